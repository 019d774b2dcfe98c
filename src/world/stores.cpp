// The stores that C++ callers can use without another library.
#include <cerrno>
#include <fstream>
#include <iterator>
#include <mutex>
#include <unordered_map>

#include "core/text.h"
#include "moe_ep/world.h"
#include "world/posix.h"
#include "world/rendezvous.h"

namespace moe_ep {
namespace {

class MemoryStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
  }

  std::optional<std::string> get(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    const auto found = values_.find(key);
    if (found == values_.end()) return std::nullopt;
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, std::string> values_;
};

/// One file a key. A value appears by rename, so a reader never sees part of one.
class FileStore final : public Store {
 public:
  explicit FileStore(const std::filesystem::path& directory) {
    std::error_code error;
    std::filesystem::create_directories(directory, error);
    if (error) {
      refuse("the file store's directory is ", directory,
             ", which cannot be created: ", error.message(),
             ". Name a folder that every rank can write.");
    }
    directory_ = std::filesystem::absolute(directory);
  }

  void set(const std::string& key, const std::string& value) override {
    const std::filesystem::path draft = directory_ / concat("draft-", world::random_token());
    std::ofstream out(draft, std::ios::binary);
    out << value;
    out.close();
    if (!out || std::rename(draft.c_str(), path_of(key).c_str()) != 0) {
      const int error = errno;
      std::remove(draft.c_str());
      world::throw_system_error("Store::set", error, concat("The file is ", path_of(key), "."));
    }
  }

  std::optional<std::string> get(const std::string& key) override {
    std::ifstream in(path_of(key), std::ios::binary);
    if (in) return std::string(std::istreambuf_iterator<char>(in), {});
    const int error = errno;
    if (error == ENOENT) return std::nullopt;
    world::throw_system_error("Store::get", error, concat("The file is ", path_of(key), "."));
  }

 private:
  [[nodiscard]] std::filesystem::path path_of(const std::string& key) const {
    std::string name = "v1-";
    for (const char c : key) {
      const bool special = c == '/' || c == '%' || c == '\0';
      name += special ? concat('%', static_cast<int>(c), '_') : std::string(1, c);
    }
    return directory_ / name;
  }

  std::filesystem::path directory_;
};

}  // namespace

std::shared_ptr<Store> make_memory_store() { return std::make_shared<MemoryStore>(); }

std::shared_ptr<Store> make_file_store(const std::filesystem::path& directory) {
  return std::make_shared<FileStore>(directory);
}

}  // namespace moe_ep

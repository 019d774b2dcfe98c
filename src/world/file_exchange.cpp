#include "world/file_exchange.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>

#include "core/text.h"
#include "world/provider.h"

namespace moe_ep::world {
namespace {

// No socket here blocks, so that Rendezvous::wait_for keeps the one deadline.
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

File open_socket() {
  return File(check_posix(socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0), "socket"));
}

/// In the abstract namespace: the name vanishes with the socket. Any user may connect to it.
struct Address {
  explicit Address(const std::string& token) {
    const size_t length =
        concat("moe_ep-", token).copy(name.sun_path + 1, sizeof name.sun_path - 1);
    bytes = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }

  sockaddr_un name{.sun_family = AF_UNIX};
  socklen_t bytes = 0;
};

uid_t user_behind(const File& connection) {
  ucred credentials{};
  socklen_t bytes = sizeof credentials;
  check_posix(getsockopt(connection.descriptor(), SOL_SOCKET, SO_PEERCRED, &credentials, &bytes),
              "getsockopt");
  return credentials.uid;
}

/// A sender's rank, and room for one descriptor.
struct Message {
  Message() = default;
  Message(const Message&) = delete;
  Message& operator=(const Message&) = delete;

  int rank = -1;
  iovec payload{.iov_base = &rank, .iov_len = sizeof rank};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &payload,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

/// Not open if the peer's queue is full for now.
File connect_to(int peer, const std::string& token) {
  File connection = open_socket();
  const Address address(token);
  if (connect(connection.descriptor(), address.get(), address.bytes) != 0) {
    const int error = errno;
    if (error == EAGAIN) return {};
    throw_system_error(
        "connect", error,
        concat("Either rank ", peer, " has stopped, or it is in another network ",
               "namespace. Run the ranks in one container, or on the host's network. ",
               kNetworkRemedy));
  }
  if (const uid_t user = user_behind(connection); user != geteuid()) {
    refuse("rank ", peer, " runs as user ", user, ", and this rank as user ", geteuid(),
           ". Ranks share memory, so start all of them as one user. ", kNetworkRemedy);
  }
  return connection;
}

/// False if the kernel holds too many descriptors in flight for now.
bool send_file(const File& connection, int rank, const File& file) {
  Message message;
  message.rank = rank;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int descriptor = file.descriptor();
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  if (sendmsg(connection.descriptor(), &message.header, MSG_NOSIGNAL) >= 0) return true;
  if (errno == EAGAIN || errno == ETOOMANYREFS) return false;
  throw_system_error("sendmsg", errno);
}

/// Stores the file that came on `connection` under its sender's rank. False if more may come.
bool receive_file(const File& connection, std::vector<File>& files) {
  Message message;
  const ssize_t bytes = recvmsg(connection.descriptor(), &message.header, MSG_CMSG_CLOEXEC);
  if (bytes < 0) return errno != EAGAIN;
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) {
    throw_system_error("recvmsg", EMFILE, "Raise the limit with ulimit -n.");
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (bytes == 0 || rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return true;
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
  File file(descriptor);
  if (message.rank >= 0 && message.rank < std::ssize(files)) files[message.rank] = std::move(file);
  return true;
}

void accept_own_user(const File& listener, std::vector<File>& connections) {
  for (;;) {
    File connection(accept4(listener.descriptor(), nullptr, nullptr, kSocketFlags));
    if (!connection.is_open()) {
      if (errno == EAGAIN || errno == ECONNABORTED) return;
      throw_system_error("accept4", errno);
    }
    if (user_behind(connection) == geteuid()) connections.push_back(std::move(connection));
  }
}

}  // namespace

std::vector<File> exchange_files(Rendezvous& rendezvous, const File& file) {
  const int world_size = rendezvous.world_size();
  const std::string token = random_token();
  const Address address(token);
  const File listener = open_socket();
  check_posix(bind(listener.descriptor(), address.get(), address.bytes), "bind");
  check_posix(listen(listener.descriptor(), SOMAXCONN), "listen");
  const std::vector<std::string> tokens = rendezvous.all_gather(token, "its socket");

  std::vector<File> outgoing(world_size);
  std::vector<bool> sent(world_size);
  std::vector<File> incoming;
  std::vector<File> files(world_size);
  rendezvous.wait_for("its shared memory", [&] {
    accept_own_user(listener, incoming);
    std::erase_if(incoming,
                  [&](const File& connection) { return receive_file(connection, files); });
    std::vector<int> missing;
    for (int peer = 0; peer < world_size; ++peer) {
      if (peer == rendezvous.rank()) continue;
      if (!outgoing[peer].is_open()) outgoing[peer] = connect_to(peer, tokens[peer]);
      if (outgoing[peer].is_open() && !sent[peer]) {
        sent[peer] = send_file(outgoing[peer], rendezvous.rank(), file);
      }
      if (!sent[peer] || !files[peer].is_open()) missing.push_back(peer);
    }
    return missing;
  });
  rendezvous.barrier("that it has everyone's shared memory");  // Only then may the sockets close.
  return files;
}

}  // namespace moe_ep::world

// The structs of NVSHMEM's host library that the heap uses, as of NVSHMEM 3.4.
#pragma once

#include <array>

namespace moe_ep::world::nvshmem {

/// Each struct begins with its version and its size.
template <class Struct>
constexpr int version_of() {
  return (1 << 16) + static_cast<int>(sizeof(Struct));
}

inline constexpr unsigned kInitWithUniqueId = 1U << 3U;
inline constexpr int kNotStarted = 0;  ///< Of `nvshmemx_init_status`.

/// `nvshmemx_uniqueid_t`.
struct UniqueId {
  int version = version_of<UniqueId>();
  std::array<char, 124> bytes{};
};

/// `nvshmemx_uniqueid_args_t`.
struct Place {
  int version = version_of<Place>();
  UniqueId* id = nullptr;
  int rank = -1;
  int world_size = -1;
};

/// `nvshmemx_init_args_t`.
struct Arguments {
  int version = version_of<Arguments>();
  Place place{};
  std::array<char, 96> reserved{};
};

/// `nvshmemx_init_attr_t`.
struct Attributes {
  int version = version_of<Attributes>();
  void* mpi_comm = nullptr;
  Arguments arguments{};
};

}  // namespace moe_ep::world::nvshmem

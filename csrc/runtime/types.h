// What the GPU's primitives and the emulator's have in common.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace dgm {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// N values that move in one access.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

// One thread's slice of each operand of mma.m16n8k16. With g = lane / 4 and q = lane % 4, and two values to a word:
using FragmentA = Vector<uint32_t, 4>;  // rows g, g + 8, g, g + 8; columns 2q, 2q, 2q + 8, 2q + 8, and the next
using FragmentB = Vector<uint32_t, 2>;  // column g; rows 2q, 2q + 8, and the next
using FragmentC = Vector<float, 4>;     // rows g, g, g + 8, g + 8; columns 2q, 2q + 1, 2q, 2q + 1
// With float32 operands it is mma.m16n8k8, and a word is one value: A's columns are q and q + 4, as are B's rows.

using Cell = Vector<uint32_t, 4>;  // one row of a matrix in shared memory

constexpr int kWarpSize = 32;

// Null, or what went wrong.
using Error = const char*;
constexpr char kTooManyBlocks[] = "too many blocks in a cooperative launch";

// The head of every binding's arguments. All fields of those are 8 bytes wide, so that they pack without padding.
struct Call {
  int64_t device;
  void* stream;
};

struct Grid {
  int blocks, threads, shared_bytes;
  bool cooperative;  // every block is resident at once, or the launch is refused
  int cluster = 1;   // this many consecutive blocks are resident together: see cluster.cuh
};

constexpr int kPortableCluster = 8, kLargestCluster = 16;  // blocks

// A barrier in shared memory that counts the bytes which other blocks store there.
struct alignas(8) Mbarrier {
  uint64_t opaque;
};

}  // namespace dgm

#define DGM_EXPORT extern "C" __attribute__((visibility("default")))

// Opens the definition of `Error dgm_<name>(const Record& record)`. It also exports `dgm_<name>_bytes()`, the size of
// the record, for Python to check against what it packs.
#define DGM_BINDING(name, Record, record)                            \
  DGM_EXPORT int64_t dgm_##name##_bytes() { return sizeof(Record); } \
  DGM_EXPORT ::dgm::Error dgm_##name(const Record& record)

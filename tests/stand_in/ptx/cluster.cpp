// A cluster's instructions: addresses in its other blocks, mbarriers, and the stores that those count.

#include "ptx.h"

namespace ptx {
namespace {

constexpr int kRankShift = 24;  // An address has its block's rank plus one up there, or zero for the block's own.

// What an mbarrier's 8 bytes hold here. Shared memory starts as all ones, which is not `kReady`.
struct Mbarrier {
  static constexpr uint8_t kReady = 1;
  int32_t missing_bytes;
  uint8_t state, parity, count, pending;

  void end_phase_if_complete() {
    if (!pending && !missing_bytes) parity ^= 1, pending = count;
  }
};

uint8_t* in_cluster(Block& own, uint32_t address, int bytes) {
  const int rank = int(address >> kRankShift) - 1;
  if (rank >= own.cluster_size) throw Fault("out-of-bounds rank in a cluster");
  Block& block = rank < 0 ? own : own.cluster[rank];
  if (block.exited) throw Fault("the block that it writes to has exited");
  return shared_at(block, address % (1 << kRankShift), bytes, true);
}

Mbarrier& mbarrier_at(Warp& warp, const Operand& address, int lane, bool initialising = false) {
  Mbarrier& barrier = *reinterpret_cast<Mbarrier*>(in_cluster(*warp.block, warp[address][lane] + address.offset, 8));
  if (!initialising && barrier.state != Mbarrier::kReady) throw Fault("the mbarrier has not been initialised");
  return barrier;
}

Action store_and_count(const Statement& s) {
  return [s](Warp& warp, Mask mask) {
    const int bytes = 4 * s[1].parts.size();
    FOR_LANES(mask) {
      const uint32_t address = warp[s[0]][lane] + s[0].offset;
      if (address >> kRankShift != uint32_t(warp[s[2]][lane]) >> kRankShift) throw Fault("the mbarrier is in another block");
      uint32_t* words = reinterpret_cast<uint32_t*>(in_cluster(*warp.block, address, bytes));
      for (Register value : s[1].parts) *words++ = warp[value][lane];
      Mbarrier& barrier = mbarrier_at(warp, s[2], lane);
      barrier.missing_bytes -= bytes;
      barrier.end_phase_if_complete();
    }
    *warp.block->progressed = true;
  };
}

Action on_mbarrier(const Statement& s) {
  if (s.has("init")) {
    return [s](Warp& warp, Mask mask) {
      FOR_LANES(mask) {
        const uint8_t count = warp[s[1]][lane];
        mbarrier_at(warp, s[0], lane, true) = {0, Mbarrier::kReady, 0, count, count};
      }
    };
  }
  if (s.has("arrive") && s.has("expect_tx")) {
    return [s](Warp& warp, Mask mask) {
      FOR_LANES(mask) {
        Mbarrier& barrier = mbarrier_at(warp, s[1], lane);
        if (!barrier.pending--) throw Fault("more arrivals than the mbarrier counts");
        barrier.missing_bytes += warp[s[2]][lane];
        barrier.end_phase_if_complete();
      }
      *warp.block->progressed = true;
    };
  }
  if (!s.has("try_wait") || !s.has("parity")) return nullptr;
  return [s](Warp& warp, Mask mask) {
    FOR_LANES(mask) warp[s[0]][lane] = mbarrier_at(warp, s[1], lane).parity != (warp[s[2]][lane] & 1);
  };
}

}  // namespace

Action within_cluster(const Statement& s) {
  const std::string& op = s.words[0];
  if (op == "mbarrier") return on_mbarrier(s);
  if (op == "st" && s.has("async") && s.has("b32")) return store_and_count(s);
  if (op == "barrier" && s.has("cluster") && s.has("arrive")) return [](Warp&, Mask) {};  // Its wait does both.
  if (op != "mapa" || !s.has("shared::cluster")) return nullptr;
  return [s](Warp& warp, Mask mask) {
    FOR_LANES(mask) warp[s[0]][lane] = (warp[s[2]][lane] + 1) << kRankShift | warp[s[1]][lane] % (1 << kRankShift);
  };
}

}  // namespace ptx

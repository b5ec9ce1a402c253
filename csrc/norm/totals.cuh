// What a group's values add up to, and how the threads of a block, and then the blocks of a team, agree on it.
// The order of every merge is fixed, so results repeat bit for bit.
#pragma once

#include "slice.cuh"

namespace dgm::norm {

// Of the gradient that reaches the norm's output, alone and times the normalised input. Then of PReLU's gradient.
struct Sums {
  float a, ah, dalpha;

  DGM_DEVICE void merge(const Sums& other) { a += other.a, ah += other.ah, dalpha = kGeneral ? dalpha + other.dalpha : 0; }
  DGM_DEVICE Sums of_lane(int bits) const {
    return {from_other_lane(a, bits), from_other_lane(ah, bits), kGeneral ? from_other_lane(dalpha, bits) : 0};
  }
};

// Every thread brings kCount totals for its slot. Thread n gets the block's total for group n, if there is one.
template <class Total, int kCount>
DGM_DEVICE Total block_total(Total (&mine)[kCount], const LaunchConfig& config, Total* scratch) {
  const int groups = kCount << config.slot_bits, in_warp = config.lane_mask() % kWarpSize;
  DGM_UNROLL_BY(1) for (int bit = 1; bit < kWarpSize; bit *= 2) {
    if (in_warp & bit) {
      DGM_UNROLL for (int i = 0; i < kCount; ++i) mine[i].merge(mine[i].of_lane(bit));
    }
  }
  if (!(thread_index() & in_warp)) {
    Total* row = scratch + (config.lane() >> config.lane_bits_in_warp()) * groups + config.slot() * kCount;
    DGM_UNROLL for (int i = 0; i < kCount; ++i) store_shared(row + i, mine[i]);
  }
  sync_block();
  Total total{};
  if (thread_index() < groups) {
    DGM_UNROLL_BY(4) for (int row = 0; row < config.warps_of_slot(); ++row) {
      total.merge(load_shared(scratch + row * groups + thread_index()));
    }
  }
  return total;
}

// The same for the team, from `partials`, which are [team, groups]. Every block of the team gets the same bits.
template <class Total>
DGM_DEVICE Total team_total(const Total* partials, int team, int group_bits, int thread_bits, Total* scratch) {
  const LaunchConfig config{group_bits, thread_bits - group_bits, true};
  constexpr int kAtOnce = 4;
  Total mine[1] = {};
  DGM_UNROLL_BY(1) for (int index = thread_index(); index < team << group_bits; index += kAtOnce << thread_bits) {
    Total others[kAtOnce] = {};
    DGM_UNROLL for (int n = 0; n < kAtOnce; ++n) {
      if (index + (n << thread_bits) < team << group_bits) others[n] = load(partials + index + (n << thread_bits));
    }
    DGM_UNROLL for (int n = 0; n < kAtOnce; ++n) mine[0].merge(others[n]);
  }
  return block_total(mine, config, scratch);
}

// Each `valid` owner brings its channel's total, and gets that of the `depth` channels that share its statistics.
template <class Total>
DGM_DEVICE Total total_of_channels(const Total& own, int depth, bool valid, Total* scratch) {
  sync_block();
  if (valid) store_shared(scratch + thread_index(), own);
  sync_block();
  Total total{};
  const Total* first = scratch + uint32_t(thread_index()) / uint32_t(depth) * depth;
  DGM_UNROLL_BY(1) for (int n = 0; valid && n < depth; ++n) total.merge(load_shared(first + n));
  return total;
}

}  // namespace dgm::norm

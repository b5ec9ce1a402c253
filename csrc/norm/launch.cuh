// From a binding's record to the kernel of its layout.
#pragma once

#include "skeleton.cuh"

namespace dgm::norm {

constexpr int kVector = 16 / sizeof(Element);
using AlongPlanes = Layout<1, kMapScale ? 1 : kVector>;
using AcrossChannels = Layout<kVector, 1>;
using Scalars = Layout<1, 1>;  // for a contiguous axis that vectors do not divide

template <template <class> class Pass>
Error run(const typename Pass<Scalars>::Arguments& a) {
  if (larger(a.params.activation.kind, a.params.input_activation.kind) >= kKnownActivations) return "unknown activation";
  return on_device(a.params.call, [&] {
    const Partition& p = a.params.partition;
    const Error error = p.vector == 1     ? launch_tiles<Pass<Scalars>>(a)
                        : p.channels_fast ? launch_tiles<Pass<AcrossChannels>>(a)
                                          : launch_tiles<Pass<AlongPlanes>>(a);
    if (error || !a.sums_over_batch()) return error;
    const Grid grid{int(ceil_div<int64_t>(p.channels, kBatchThreads / kWarpSize)), kBatchThreads, 0, false};
    return launch(norm_over_batch<typename Pass<Scalars>::Arguments>, grid, a.params.call, a);
  });
}

// Each query answers into host memory.
struct Preparation {
  Call call;
  int64_t shared_bytes;
  int64_t* threads;  // for each kernel, how many its registers let a multiprocessor hold
};

template <class Pass>
Error prepare_one(const Preparation& p, int64_t& threads) {
  int blocks, processors;
  if (Error error = prepare(norm_tiles<Pass>, {1, kBatchThreads, 0, false}, p.call, blocks, processors)) return error;
  threads = larger(kMaxThreads, blocks / processors * kBatchThreads);
  return prepare(norm_tiles<Pass>, {1, kMaxThreads, int(p.shared_bytes), false}, p.call, blocks, processors);
}

template <template <class> class Pass>
Error prepare_layouts(const Preparation& p, int64_t* threads) {
  Error error = prepare_one<Pass<Scalars>>(p, threads[0]);
  if (!error) error = prepare_one<Pass<AlongPlanes>>(p, threads[1]);
  return error ? error : prepare_one<Pass<AcrossChannels>>(p, threads[2]);
}

struct CooperationQuery {
  Call call;
  int64_t shared_bytes, processors;
  int64_t* blocks;  // the most that a cooperative launch is granted, or -1 if that cannot be found out now
};

// A slice of a GPU, as under MPS, refuses what the occupancy promises, and a refusal would ruin a graph's capture.
// Launches of the largest block, with no waves, find the limit beforehand.
template <class Pass>
Error count_cooperating(const CooperationQuery& q) {
  if (capturing(q.call)) return *q.blocks = -1, nullptr;
  Launched<Pass> idle{};
  Partition& p = idle.arguments.params.partition;
  p.teams = p.iterations = p.kept = 1;
  for (*q.blocks = q.processors; *q.blocks > 1; --*q.blocks) {
    const Error error = launch(norm_tiles<Pass>, {int(*q.blocks), kMaxThreads, int(q.shared_bytes), true}, q.call, idle);
    if (!error || strcmp(error, kTooManyBlocks)) return error;
  }
  return nullptr;
}

}  // namespace dgm::norm

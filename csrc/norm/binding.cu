// What Python calls. Each function takes one record, which kernels/norm/on_cuda.py packs field by field.

#include "backward.cuh"
#include "forward.cuh"
#include "launch.cuh"

namespace dgm::norm {

// Once per device, before the others.
DGM_BINDING(prepare, Preparation, p) {
  return on_device(p.call, [&] {
    const Error error = prepare_layouts<Forward>(p, p.threads);
    return error ? error : prepare_layouts<Backward>(p, p.threads + 3);
  });
}

DGM_BINDING(count_cooperating, CooperationQuery, q) {
  return on_device(q.call, [&] { return count_cooperating<Forward<Scalars>>(q); });
}

DGM_BINDING(norm_forward, ForwardArguments, a) {
  const Grid grid{int(ceil_div<int64_t>(groups_of(a.params.partition), kBatchThreads / kWarpSize)), kBatchThreads, 0, false};
  const Error error = a.given ? on_device(a.params.call, [&] { return launch(merge_given_moments, grid, a.params.call, a); }) : nullptr;
  return error ? error : run<Forward>(a);
}

DGM_BINDING(norm_backward, BackwardArguments, a) { return run<Backward>(a); }

}  // namespace dgm::norm

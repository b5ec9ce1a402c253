// The second derivative is a library of its own, so that only a gradient penalty waits for its build.

#include "launch.cuh"
#include "second.cuh"

namespace dgm::norm {

// Once per device, before the others.
DGM_BINDING(prepare, Preparation, p) {
  return on_device(p.call, [&] { return prepare_layouts<Second>(p, p.threads); });
}

DGM_BINDING(count_cooperating, CooperationQuery, q) {
  return on_device(q.call, [&] { return count_cooperating<Second<Scalars>>(q); });
}

DGM_BINDING(norm_second, SecondArguments, a) { return run<Second>(a); }

}  // namespace dgm::norm

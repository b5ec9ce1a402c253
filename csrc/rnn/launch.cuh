// The host's side of the time loop: how many teams fit, how a batch is divided among them, and the launch.
#pragma once

#include <string.h>

#include "stepwise.cuh"
#include "time_loop.cuh"

namespace dgm::rnn {

template <class Pass>
Grid grid_for(int teams) {
  using Team = TeamOf<Pass>;
  static_assert(sizeof(typename Team::Shared) <= DGM_SHARED_BYTES, "on_cuda.py counts on more room than there is");
  // Blocks that poll each other would hang unless all of them are running.
  return {teams * kTeamBlocks, Team::kThreads, sizeof(typename Team::Shared), kOnRing, kInCluster ? kTeamBlocks : 1};
}

template <class Pass>
Grid stepwise_grid(int teams) {
  using Team = typename Stepwise<Pass>::Team;
  return {teams * kTeamBlocks, Team::kThreads, sizeof(typename Team::Shared), false};
}

// Prepares the kernels. `teams` is 0 if not even one fits.
template <class Pass>
Error count_teams(const Call& call, bool cooperates, int64_t& teams) {
  int blocks, processors;
  if constexpr (kOnRing) {
    if (Error error = prepare(one_iteration<Pass>, stepwise_grid<Pass>(1), call, blocks, processors)) return error;
  }
  if (Error error = prepare(time_loop<Pass>, grid_for<Pass>(1), call, blocks, processors)) return error;
  teams = kTeamBlocks == 1 ? blocks : smaller(blocks, processors) / kTeamBlocks;
  // A slice of a GPU, as under MPS, may refuse what the occupancy promised. A launch with no jobs finds that out.
  if constexpr (kInCluster) {
    teams = smaller<int64_t>(teams, prepare_clusters(time_loop<Pass>, grid_for<Pass>(1), call));
    if (teams && !capturing(call) && launch(time_loop<Pass>, grid_for<Pass>(1), call, LoopArguments<Pass>{})) teams = 0;
  }
  for (; kOnRing && cooperates && teams && !capturing(call); --teams) {
    const Error error = launch(time_loop<Pass>, grid_for<Pass>(teams), call, LoopArguments<Pass>{});
    if (!error || strcmp(error, kTooManyBlocks)) return error;
  }
  return nullptr;
}

template <class Pass>
Partition make_partition(const Shape& shape) {
  using Team = TeamOf<Pass>;
  const int64_t tiles = ceil_div<int64_t>(shape.batch, Team::kSamples);
  const int64_t per_direction = larger<int64_t>(1, shape.teams / shape.directions);
  const int64_t runs = smaller(tiles, ceil_div(tiles, per_direction * Team::kInterleaved) * per_direction);
  const int64_t jobs = runs * shape.directions, teams = smaller(jobs, shape.teams);
  const int64_t messages = ceil_div(jobs, teams) * ceil_div(tiles, runs) * shape.steps;
  return {int(teams), int(jobs), int(runs), int(smaller<int64_t>(messages, kRingSlots))};
}

template <class Pass>
int64_t ring_words(const Partition& partition) { return partition.teams * TeamOf<Pass>::ring_words(partition.ring_slots); }

template <class Pass>
int64_t workspace_words(const Shape& shape) {
  if constexpr (kOnRing) {
    if (!shape.cooperates) return Stepwise<Pass>::words(shape);
  }
  return ring_words<Pass>(make_partition<Pass>(shape));
}

template <class Pass>
Error launch_stepwise(const typename Pass::Arguments& a) {
  const int runs = smaller<int64_t>(Stepwise<Pass>::tiles(a.shape), larger<int64_t>(1, a.shape.teams / a.shape.directions));
  Error error = nullptr;
  for (int iteration = 0; iteration <= a.shape.steps && !error; ++iteration) {
    error = launch(one_iteration<Pass>, stepwise_grid<Pass>(runs * a.shape.directions), a.call, Stepwise<Pass>{a, runs, iteration});
  }
  return error;
}

template <class Pass>
Error launch_time_loop(const typename Pass::Arguments& a) {
  if constexpr (kOnRing) {
    if (!a.shape.cooperates) return launch_stepwise<Pass>(a);
  }
  const Partition partition = make_partition<Pass>(a.shape);
  if (const int64_t words = ring_words<Pass>(partition)) {
    if (Error error = fill(a.sequences.workspace, kEmptyByte, words * sizeof(uint32_t), a.call)) return error;
  }
  return launch(time_loop<Pass>, grid_for<Pass>(partition.teams), a.call, LoopArguments<Pass>{a, partition});
}

}  // namespace dgm::rnn

// Clusters: their barrier, mbarriers, and stores into another block's shared memory.
//
// A store may land at any time from its start to the end of its mbarrier's phase. So nobody may touch its target in
// between, and it lands as late as it can: by chance, when somebody waits for it.

#include <string.h>

#include "machine.h"

namespace dgm::emulator {

namespace {

size_t offset_of(const void* address, size_t bytes) {
  const size_t offset = static_cast<const char*>(address) - static_cast<char*>(shared_memory());
  const size_t size = 2 * current->block->touches.size();
  if (offset > size || offset + bytes > size) fail("out-of-bounds address in a cluster's shared memory");
  if (offset % bytes) fail("misaligned address in a cluster's shared memory");
  return offset;
}

Cluster& own_cluster() {
  if (!current->block->cluster) fail("the launch has no clusters");
  return *current->block->cluster;
}

Phases& phases_of(Block& block, const Mbarrier* barrier) {
  const auto found = block.mbarriers.find(offset_of(barrier, sizeof *barrier));
  if (found == block.mbarriers.end() || found->second.made_in == own_cluster().barriers) {
    fail("race on an mbarrier of block %d: no barrier of the cluster has followed its initialisation", block.index);
  }
  return found->second;
}

void end_phase_if_complete(Phases& phases) {
  if (!phases.expected || phases.missing_bytes) return;
  phases.expected = false;
  ++phases.ended;
}

void land(Block& block, Phases& phases, size_t index) {
  const RemoteStore store = phases.under_way[index];
  phases.under_way[index] = phases.under_way.back();
  phases.under_way.pop_back();
  memcpy(reinterpret_cast<char*>(block.shared.data()) + store.offset, store.value, store.bytes);
  for (size_t at = store.offset; at < store.offset + store.bytes; at += 4) block.arrivals[at / 4] = {&phases, phases.ended, false};
  --block.remote_stores, --store.from->remote_stores;
  phases.missing_bytes -= store.bytes;
  end_phase_if_complete(phases);
}

}  // namespace

bool check_arrival(size_t offset) {
  const Arrival& arrival = current->block->arrivals[offset / 4];
  if (!arrival.counted_by) return false;
  if (arrival.under_way || arrival.counted_by->seen[current->index] <= arrival.phase) {
    fail("race on byte %zu of shared memory: another block writes it, and this thread has not waited for that", offset);
  }
  return true;
}

void check_exit(const Block& block) {
  if (block.remote_stores) fail("its block exits while a store to or from another block is under way");
}

void send_to_block(int rank, const void* to, const void* value, size_t bytes, Mbarrier* barrier) {
  if (size_t(rank) >= own_cluster().blocks.size()) fail("out-of-bounds rank %d in a cluster", rank);
  Block& target = *own_cluster().blocks[rank];
  if (!target.running) fail("a store to block %d, which has exited", target.index);
  RemoteStore store{current->block, offset_of(to, bytes), bytes, {}};
  memcpy(store.value, value, bytes);
  Phases& phases = phases_of(target, barrier);
  for (size_t at = store.offset; at < store.offset + bytes; at += 4) {
    Arrival& arrival = target.arrivals[at / 4];
    if (arrival.under_way) fail("race on byte %zu of block %d's shared memory: two stores are under way", at, target.index);
    arrival = {&phases, 0, true};
  }
  phases.under_way.push_back(store);
  ++target.remote_stores, ++current->block->remote_stores;
  progressed = true;
}

}  // namespace dgm::emulator

namespace dgm {

using namespace emulator;

void sync_cluster() {
  Cluster& cluster = own_cluster();
  const int passed = cluster.barriers;
  sync_block();
  if (current->index == 0) {
    if (++cluster.arrived == int(cluster.blocks.size())) cluster.arrived = 0, ++cluster.barriers;
    while (cluster.barriers == passed) yield_to_other_blocks();
  }
  sync_block();
}

void init_barrier(Mbarrier* barrier) {
  Block& block = *current->block;
  block.mbarriers[offset_of(barrier, sizeof *barrier)] = {own_cluster().barriers, std::vector<int>(block.warps.size() * kWarpSize)};
}

void expect_bytes(Mbarrier* barrier, uint32_t bytes) {
  Phases& phases = phases_of(*current->block, barrier);
  if (phases.expected) fail("race on an mbarrier: it is armed twice in one phase");
  phases.expected = true;
  phases.missing_bytes += bytes;
  end_phase_if_complete(phases);
  progressed = true;
}

bool phase_has_ended(Mbarrier* barrier, uint32_t parity) {
  Phases& phases = phases_of(*current->block, barrier);
  if (phases.ended % 2 == int(parity) && !phases.under_way.empty()) {
    progressed = true;
    for (size_t count = dice() % 8; count && !phases.under_way.empty(); --count) {
      land(*current->block, phases, dice() % phases.under_way.size());
    }
  }
  if (phases.ended % 2 == int(parity)) return false;
  phases.seen[current->index] = phases.ended;
  return true;
}

}  // namespace dgm

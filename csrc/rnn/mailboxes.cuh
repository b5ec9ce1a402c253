// How the blocks of a cluster pass messages: each writes its part straight into slots in the others' shared memory.
//
// A slot has an mbarrier, which counts the bytes that arrive. Messages are received in the order in which they were sent,
// at most kInterleaved behind. No slot is ever marked as free, because there are twice that many: a thread sends message
// n only once it has all of message n - kInterleaved, and each block sent its part of that after it had read message
// n - 2 * kInterleaved, the last in the same slot.
#pragma once

#include "../runtime/cluster.cuh"
#include "group.cuh"

namespace dgm::rnn {

// Every byte of a `Message` is sent exactly once.
template <class Message>
class Mailboxes {
  static constexpr int kOtherBytes = 50 * 1024;  // the most shared memory that a team needs besides
  // The GPU runs all of a cluster at once, so only a fault could make a wait this long. A trap is better than a hang.
  static constexpr uint32_t kMaxTries = 1 << 28;

 public:
  static constexpr int kInterleaved = 2 * kInFlight * sizeof(Message) + kOtherBytes <= DGM_SHARED_BYTES ? kInFlight : 2;
  static constexpr uint32_t kSlots = 2 * kInterleaved;

  struct Slot {
    Message message;
    Mbarrier barrier;
  };

  struct Shared {
    Slot slots[kSlots];
  };

  // After this every block of the cluster is running, and ready to receive.
  DGM_DEVICE explicit Mailboxes(Shared* shared) : slots(shared->slots) {
    if (thread_index() < kSlots) init_barrier(&slots[thread_index()].barrier);
    sync_cluster();
  }

  // The slot of the next message, in every block. Every thread calls it, and then sends its part.
  DGM_DEVICE Slot& outgoing() {
    Slot& slot = slots[sent++ % kSlots];
    if (thread_index() == 0) expect_bytes(&slot.barrier, sizeof(Message));
    return slot;
  }

  // Waits for the oldest message that is still to be received. Every thread calls it.
  DGM_DEVICE const Message& incoming() {
    Slot& slot = slots[received % kSlots];
    const uint32_t parity = received++ / kSlots % 2;
    DGM_UNROLL_BY(1) for (uint32_t tries = 0; !phase_has_ended(&slot.barrier, parity); ++tries) {
      if (tries == kMaxTries) trap();
      yield_to_other_blocks();
    }
    sync_warp();
    return slot.message;
  }

  // No block may exit while a store from it or to it is under way. All have arrived once every block is here.
  DGM_DEVICE void finish() const { sync_cluster(); }

 private:
  Slot* const slots;
  uint32_t sent = 0, received = 0;
};

}  // namespace dgm::rnn

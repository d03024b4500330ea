// NCCL with no GPU. A call becomes transfers through mailboxes in shared memory, and holds its stream until
// they are done. A peer that is absent or in another call is waited for in silence, until ncclCommAbort.
#pragma once

#include <nccl.h>

#include <array>
#include <atomic>
#include <vector>

#include "device.h"

namespace standin {

enum class Kind { all_reduce, broadcast, reduce, all_gather, reduce_scatter, all_to_all, gather, message };

/// What both ends of a transfer must agree on.
struct Label {
  Kind kind{};
  int type = 0, op = 0, root = 0;
  std::size_t count = 0;
  bool operator==(const Label&) const = default;
};

/// Holds one piece, so a small send ends before its recv begins.
struct Mailbox {
  std::atomic<bool> full, sender_connected, receiver_connected;
  Label label;
  std::array<char, 64 << 10> bytes;
};

/// The start of a communicator's file. Two mailboxes for each sender and receiver follow it: one for
/// collectives, and one for send and recv.
struct alignas(Mailbox) Members {
  std::atomic<int> joined;
  std::array<std::size_t, 256> hosts;  ///< Digests of NCCL_HOSTID.
};

}  // namespace standin

struct ncclComm {
  std::string name;
  int rank = 0, size = 0, children = 0;
  bool blocking = true;
  int file = -1;  ///< Each rank locks the byte with its number for as long as it lives.
  standin::Members* members = nullptr;
  std::atomic<bool> aborted = false;
  std::atomic<int> launched = 0, ended = 0;
  std::atomic<ncclResult_t> status = ncclSuccess;

  standin::Mailbox* box(int from, int to, bool is_message) const {
    return reinterpret_cast<standin::Mailbox*>(members + 1) + (from * size + to) * 2 + (is_message ? 1 : 0);
  }
  /// Whether the peer was on another host, and its process has ended.
  bool has_lost(int peer) const;
};

namespace standin {

struct Transfer {
  Mailbox* box;
  int peer;
  bool sends;
  char* bytes;
  std::size_t size;
  std::size_t moved = 0;
  bool done = false;
};

struct Call {
  ncclComm_t comm;
  cudaStream_t stream;
  Label label;
  std::vector<Transfer> transfers;
  Task finish = [] {};
  bool hangs = false;

  void send(int peer, const void* bytes, std::size_t size);
  void receive(int peer, void* bytes, std::size_t size);
};

/// The "kernel" of one group of calls. All of them advance together, but each mailbox is used in order.
void run(std::vector<Call> calls);
/// Enqueues the call, or keeps it for ncclGroupEnd.
ncclResult_t submit(Call call);

/// False if the communicator is aborted first.
bool wait_for(ncclComm_t comm, const std::function<bool()>& done);
/// A step that makes the CPU wait. A non-blocking communicator takes it in a thread, and is polled.
ncclResult_t on_host(ncclComm_t comm, std::function<bool()> step);

std::size_t width_of(ncclDataType_t type);
/// Reduces `parts`, which holds `count` elements from each rank.
using Fold = void (*)(void* out, const char* parts, std::size_t count, int ranks, ncclRedOp_t op);
Fold fold_for(ncclDataType_t type);

}  // namespace standin

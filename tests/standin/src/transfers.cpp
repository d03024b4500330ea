// Connecting, enqueuing and running NCCL's calls, and the faults that can be made to strike them.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "communicator.h"

namespace standin {
namespace {

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped_calls;

bool advance(Transfer& transfer, const Label& label) {
  static const bool kTakesAnything = setting("STANDIN_MISMATCH", "hang") == "complete";
  Mailbox& box = *transfer.box;
  if (box.full == transfer.sends || (!transfer.sends && box.label != label && !kTakesAnything)) return false;
  const std::size_t piece = std::min(transfer.size - transfer.moved, box.bytes.size());
  char* own = transfer.bytes + transfer.moved;
  if (transfer.sends) {
    box.label = label;
    std::copy_n(own, piece, box.bytes.data());
  } else {
    std::copy_n(box.bytes.data(), piece, own);
  }
  box.full = transfer.sends;
  transfer.moved += piece;
  transfer.done = transfer.moved == transfer.size;
  return true;
}

void notice_lost_peers(const Call& call) {
  for (const Transfer& each : call.transfers) {
    // In this order, as a peer may fill its mailbox and then end.
    if (!each.done && call.comm->has_lost(each.peer) && each.box->full == each.sends)
      call.comm->status = ncclRemoteError;
  }
}

// NCCL connects two ranks when they first need it, and until then the call itself blocks.
bool are_connected(const std::vector<Call>& calls) {
  static const bool kIsLazy = setting("STANDIN_CONNECT", "lazy") == "lazy";
  bool all = true;
  for (const Call& call : calls) {
    for (const Transfer& each : call.transfers) {
      (each.sends ? each.box->sender_connected : each.box->receiver_connected) = true;
      all = all && each.box->sender_connected && each.box->receiver_connected;
    }
  }
  return all || !kIsLazy;
}

ncclResult_t launch_calls(const std::vector<Call>& calls) {
  if (calls.empty()) return ncclSuccess;
  ncclComm_t comm = calls[0].comm;
  cudaStream_t stream = resolve(calls[0].stream);
  const auto step = [=] {
    if (!wait_for(comm, [&] { return are_connected(calls); })) return false;
    const int counted = capture_id(stream) == 0 ? 1 : 0;
    // A communicator's calls run in the order of their launches, whatever their streams.
    const int turn = comm->launched += counted;
    enqueue(stream, [=] {
      while (counted != 0 && comm->ended < turn - 1 && !comm->aborted) usleep(50);
      run(calls);
      comm->ended += counted;
    });
    return true;
  };
  return are_connected(calls) && step() ? ncclSuccess : on_host(comm, step);
}

// STANDIN_FAULT=KIND:RANK:N strikes the Nth NCCL call of the process with that $RANK.
void strike(Call& call) {
  static std::atomic<int> calls = 0;
  static const std::string kFault = setting("STANDIN_FAULT", "");
  const std::string here = ":" + setting("RANK", "") + ":" + std::to_string(++calls);
  call.hangs = kFault.ends_with(here);
  if (kFault == "error" + here) enqueue(call.stream, [comm = call.comm] { comm->status = ncclRemoteError; });
  if (kFault == "device" + here) enqueue(call.stream, [] { fail_device(cudaErrorECCUncorrectable); });
}

}  // namespace

void Call::send(int peer, const void* bytes, std::size_t size) {
  transfers.push_back({comm->box(comm->rank, peer, label.kind == Kind::message), peer, true,
                       const_cast<char*>(static_cast<const char*>(bytes)), size});
}

void Call::receive(int peer, void* bytes, std::size_t size) {
  transfers.push_back({comm->box(peer, comm->rank, label.kind == Kind::message), peer, false,
                       static_cast<char*>(bytes), size});
}

void run(std::vector<Call> calls) {
  constexpr unsigned kLongestPause = 2000;
  for (unsigned pause = 20; !calls.empty();) {
    std::set<std::pair<Mailbox*, bool>> busy;
    bool advanced = false;
    std::erase_if(calls, [&](Call& call) {
      if (call.comm->aborted) return true;
      if (call.hangs) return false;
      for (Transfer& each : call.transfers) {
        if (!each.done && busy.insert({each.box, each.sends}).second) advanced |= advance(each, call.label);
      }
      if (pause == kLongestPause) notice_lost_peers(call);
      if (!std::ranges::all_of(call.transfers, &Transfer::done)) return false;
      call.finish();
      return true;
    });
    pause = advanced ? 20 : std::min(pause * 2, kLongestPause);
    if (!advanced) usleep(pause);
  }
}

ncclResult_t submit(Call call) {
  strike(call);
  if (group_depth == 0) return launch_calls({std::move(call)});
  grouped_calls.push_back(std::move(call));
  return ncclSuccess;
}

extern "C" {

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  return --group_depth > 0 ? ncclSuccess : launch_calls(std::exchange(grouped_calls, {}));
}
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info) {
  --group_depth;
  grouped_calls.clear();
  info->estimatedTime = 1;
  return ncclSuccess;
}

}  // extern "C"

}  // namespace standin

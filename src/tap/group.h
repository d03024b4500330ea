// World's private state, shared by its source files.
#pragma once

#include <tuple>

#include "tap/world.h"

namespace lockstep::tap {

struct World::SeriesState {
  board::SeriesKey key;
  board::Slot* slot;  ///< Null once the group is closed.
  board::PeerCheck peer_check;
  std::string backend;
  std::string label;
  bool queued;
  bool judged;
  std::uint64_t running_hash = 0;
  /// Once a call has been refused, the peers still wait in theirs, and would take the next payload.
  std::string refusal;
  /// Why its calls go unchecked from some number on, if they do.
  Unchecked why_unchecked = Unchecked::after_failed_call;
  /// The backend's own count after the latest call that we saw, if that is known, and the calls now inside
  /// it.
  std::optional<std::uint64_t> backend_count;
  int calls_in_backend = 0;
  bool keeps_no_count = false;
  /// The latest call, from its check until the backend has taken it.
  struct BeingSent {
    int thread = 0;
    board::Position position = 0;
    Duration since{};
    bool is_held = false;
  };
  std::optional<BeingSent> being_sent;
  bool keeps_order_of_threads = true;
  /// For each line, digests of the first few different calls that it has made. Kept only between hosts.
  std::unordered_map<board::FrameId, std::vector<std::uint64_t>> calls_by_stack;
  std::unordered_map<board::FrameId, std::uint64_t> small_reductions_by_stack;
};

struct World::Group {
  std::shared_ptr<const Ranks> members;
  std::string label;
  std::shared_ptr<SeriesState> splits;                   ///< Null until the first.
  std::vector<std::shared_ptr<SeriesState>> all_series;  ///< One for each backend.
  std::map<std::string, std::shared_ptr<SeriesState>, std::less<>> series_by_device;
  /// By the collectives' key, sender, receiver and tag.
  std::map<std::tuple<board::SeriesKey, int, int, int>, std::shared_ptr<SeriesState>> channels;
};

}  // namespace lockstep::tap

// Copies streams and calls from the board into a Snapshot.
#pragma once

#include <unordered_map>

#include "board/reader.h"
#include "model/stack_table.h"

namespace lockstep::monitor {

class CallReader {
 public:
  CallReader(Snapshot& snapshot, StackTable& stacks) : snapshot_(snapshot), stacks_(stacks) {}

  /// Reads the rank's progress, and its latest `depth` calls, or more if its device is further behind.
  void read(const board::Slab& slab, std::size_t depth, Rank& rank);

  /// Nothing for a stream that is forgotten, or is not to be judged.
  std::optional<StreamId> stream_with(board::StreamKey key) const;

 private:
  void read_slots(const board::Slab& slab, Rank& rank);
  void read_device_and_notes(const board::Slab& slab, Rank& rank);
  std::size_t depth_to_device(const board::Slab& slab, std::size_t depth, const Rank& rank) const;
  std::optional<StreamId> add_stream(const board::Slab& slab, board::StreamKey key,
                                     const board::StreamInfo& info);
  std::optional<Call> call_from(const board::Slab& slab, const board::Entry& entry, const Rank& rank);
  StackId stack_at(const board::Slab& slab, board::FrameId frame);

  Snapshot& snapshot_;
  StackTable& stacks_;
  std::unordered_map<board::StreamKey, StreamId> streams_;
  std::unordered_map<board::FrameId, StackId> stacks_of_this_slab_;
};

}  // namespace lockstep::monitor

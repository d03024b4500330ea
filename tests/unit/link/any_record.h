// Any bytes as a record of the link, for its fuzzer and for the seeded test beside it. The first byte is the
// record's kind.
#pragma once

#include <stdexcept>

#include "diagnose/diagnose.h"
#include "diagnose/status.h"
#include "diagnose/stragglers/job_timing.h"
#include "link/digest_check.h"
#include "link/large_job.h"
#include "link/merge.h"
#include "link/wire.h"
#include "report/report.h"
#include "report/status.h"

namespace lockstep::simulation {

/// Of four ranks, of which the last two are another host's.
inline LargeJob small_job(unsigned variant) {
  return {4, 3, static_cast<Mishap>(variant % 5), variant % 2 == 0};
}

/// With what LargeJob leaves out, as a mutation seldom makes a whole new item.
inline Snapshot with_rarer_parts(Snapshot part) {
  part.all_series.push_back({.members = {2, 3}, .channel = Channel{0, 2, 3}, .key = 2});
  part.source[{"/job/train.py", 20}].blocks.emplace_back();
  Rank& rank = part.ranks.back();
  rank.progress[1] = {.calls = 1, .skipped = Progress::Skipped{1, 1}};
  rank.calls.push_back({.signature = {.op = Op::recv, .root = 2}, .series = 1, .sequence = 1, .stack = 2});
  rank.calls.front().sends = rank.calls.front().receives = {1, 2, 3, 4};
  rank.device_reading.emplace();
  rank.backend_failure.emplace();
  rank.unchecked.emplace_back();
  rank.ignored_timeouts.emplace_back();
  for (Rank& one : part.ranks) {
    for (std::uint32_t steps = 7; steps < 10; ++steps) {
      const auto own = static_cast<std::uint64_t>(one.rank);
      one.training_record.checks.push_back({.round = steps,
                                            .replicas = Replicas::ddp,
                                            .digest = own,
                                            .tensors = {{own, {1.0 * steps * one.rank}}},
                                            .steps = steps,
                                            .learning_rates = {1},
                                            .gradient = {1, steps, 1}});
      one.training_record.batches.push_back({.pass = 1,
                                             .index = steps - 6,
                                             .backward_passes = static_cast<std::uint16_t>(steps),
                                             .follows_own_batch = true,
                                             .hashes = {steps}});
      one.training_record.calls.push_back(
          {.series = 1, .sequence = steps, .name = std::to_string((steps + own) % 2)});
    }
  }
  rank.step_timings.push_back({.key = 1, .ended_at = Duration(9), .length = Duration(5), .samples = {{1}}});
  rank.threads[0].handling = Exception{"KeyError", "1", 1, {Exception{"OSError"}}};
  return part;
}

/// Made here and not stored, since the encoding changes with every field.
inline std::vector<std::string> sample_records() {
  using link::encode;
  const Snapshot whole = LargeJob{4, 3, Mishap::wrong_size}.snapshot(0, 4);
  const Signature signature = whole.ranks[0].calls[0].signature;
  std::vector<std::string> samples = {
      'A' + encode(link::Announcement{.diagnosis = diagnose(whole).value()}),
      'B' + encode(link::Bulletin{.host = "node1", .ranks = {0, 1}, .job = "4711"}),
      'C' +
          encode(link::PendingCall{.sequence = 1, .signature = signature, .sends = {1, 2}, .receives = {3}}),
      'H' + encode(link::Heartbeat{.ranks = {2, 3}, .digests = {{1, false, {{1, 1, signature}, {2, 2}}}}}),
      'S' + encode(summarise(whole, {}))};
  for (unsigned variant = 0; variant < 10; ++variant) {
    const auto kind = static_cast<char>('0' + variant);
    const Snapshot part = small_job(variant).snapshot(2, 4);
    samples.push_back(kind + encode(link::SnapshotReply{1, part}));
    samples.push_back(kind + encode(link::SnapshotReply{1, with_rarer_parts(part)}));
  }
  return samples;
}

template <typename Record>
bool if_decoded(std::string_view bytes, auto use) {
  std::optional<Record> record = link::decode<Record>(bytes);
  if (!record) return false;
  const std::string again = link::encode(*record);
  if (link::encode(link::decode<Record>(again).value()) != again)
    throw std::logic_error("a record has changed");
  use(*record);
  return true;
}

/// Does with the record what a monitor would. False if it is refused.
inline bool decode_and_use(std::string_view input) {
  if (input.empty()) return false;
  const std::string_view bytes = input.substr(1);
  switch (input[0]) {
    case 'A':
      return if_decoded<link::Announcement>(
          bytes, [](const auto& announcement) { render_text(announcement.diagnosis.finding, Colour::off); });
    case 'B':
      return if_decoded<link::Bulletin>(bytes, [](const auto& bulletin) { name_ranks(bulletin.ranks); });
    case 'C':
      return if_decoded<link::PendingCall>(bytes, [](const auto& call) {
        const Signature own{.op = call.signature.op, .dtype = Dtype::uint8, .element_size = 1, .count = 8};
        compare_calls(own, call.signature, false);
        compare_exchange(own, {1, 1}, call.signature, transfer_of(call.sends, call.receives, 1));
        describe(call.signature);
      });
    case 'H':
      return if_decoded<link::Heartbeat>(bytes, [](const auto& heartbeat) {
        link::DigestCheck().compare(heartbeat.digests, {});
        name_ranks(heartbeat.ranks);
      });
    case 'S':
      return if_decoded<JobStatus>(bytes, [](const auto& status) {
        render_status_text({status});
        render_status_json({status});
        render_status_metrics({status});
      });
    default:
      return if_decoded<link::SnapshotReply>(bytes, [&](const auto& reply) {
        const Snapshot* part = &reply.snapshot;
        const Snapshot whole =
            link::merge(small_job(static_cast<unsigned>(input[0] - '0')).snapshot(0, 2), {&part, 1});
        summarise(whole, {});
        JobTiming timing(std::chrono::minutes(1));
        timing.add(whole);
        render_json(timing.summary());
        for (const Warning& warning : diagnose_training(whole)) render_text(warning.finding, Colour::off);
        if (const auto found = diagnose(whole)) render_text(found->finding, Colour::off);
      });
  }
}

}  // namespace lockstep::simulation

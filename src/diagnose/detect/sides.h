// Folds ranks into the sides of a fault.
#pragma once

#include "diagnose/detect/fault.h"
#include "diagnose/job/endings.h"

namespace lockstep::diagnosis {

using Role = RankSet::Role;

/// `call` is null if it is no longer recorded.
RankSet side_of_call(const Rank& rank, const Call* call, Role role = Role::called);

/// A live rank, where it is now.
RankSet side_of_live(const Rank& rank);

RankSet side_of_failed(const Rank& rank, const Exception* exception);

/// The first of `failed`, and those that failed as it did. The rest go to `others`.
RankSet side_of_first(const Job& job, const std::vector<Ended>& failed, Ranks& others);

/// Merges the sides that did the same at the same place, keeping their order.
std::vector<RankSet> folded(std::vector<RankSet> sides);

/// One side for all, whatever small differences there are. The most, of those best known, stand for them.
RankSet joined(std::vector<RankSet> sides);

Ranks ranks_of(const std::vector<RankSet>& sides);

/// The fault is in a send and a recv that were only lined up, and that could not pair if they did meet.
bool are_ends_unequal(const Job& job, const Fault& fault);

/// Every member is known to have made the fault's call, and none waited in a later one.
bool have_all_come(const Job& job, const Fault& fault);

/// The ports that went down, if the fault is one that a broken link can cause.
std::span<const PortDown> ports_behind(const Job& job, const Fault& fault);

/// Adds the ranks outside the fault's sides, where they wait or waited.
void add_victims(const Job& job, Fault& fault);

}  // namespace lockstep::diagnosis

// A dead job's record has holes. This says where they are, and quotes what is there.
#pragma once

#include "diagnose/fault.h"
#include "model/symptoms.h"

namespace lockstep::diagnosis {

/// As classify, but also by where it was raised.
ErrorKind kind_of(const Job& job, const Exception& exception);

/// torchrun's own wait for the other hosts, once its workers have finished.
bool is_at_exit_barrier(const Job& job, const Exception& exception);

/// The ranks that must exist, and of which nothing is known but that their launcher stopped them.
Ranks unseen_ranks(const Job& job);

/// Every member is known to have made the fault's call, and none waited in a later one.
bool have_all_come(const Job& job, const Fault& fault);

/// NCCL's barrier is an all_reduce of one element.
bool may_be_barrier(const Job& job, const Call& call);

/// What the stacks of live processes show, if the record has any and nothing better.
std::optional<Fault> find_hang_in_stacks(const Job& job);

/// Adds the quotes, what the record cannot tell, and how to learn that. Takes out unnamed ranks' numbers.
void add_from_record(const Job& job, const Fault& fault, const std::vector<std::size_t>& order,
                     Finding& finding);

Finding write_up_no_failure(const Job& job);

}  // namespace lockstep::diagnosis

// The one table from an error's words to what they mean.
#pragma once

#include <span>
#include <string_view>

#include "model/snapshot.h"

namespace lockstep {

struct KnownError {
  std::string_view text;
  /// Without a kind, the words count only in an exception: healthy jobs log some of them too.
  std::optional<ErrorKind> kind;
  ErrorCode code = ErrorCode::other;
  std::string_view along_with;  ///< The message must hold this too, where other programs also print `text`.
  bool may_pass = false;        ///< It shows a moment, and decides nothing if the job then makes progress.
};

std::span<const KnownError> known_errors();

/// The first known error with a kind that `text` holds, or null.
const KnownError* symptom_in(std::string_view text);

/// Fills in the `facts` of the exception and of those before it. `stacks` are those that it refers to.
void identify(Exception& exception, std::span<const Stack> stacks);

/// The same for one exception, by its words alone.
ErrorFacts facts_of(std::string_view type, std::string_view message);

/// Nothing unless the error tells of an event outside the job.
std::optional<JobEvent> job_event_in(const Exception& exception);

}  // namespace lockstep

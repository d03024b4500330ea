// What a library's call is for, from the frames that it was made under.
#pragma once

#include <string>
#include <string_view>

#include "model/snapshot.h"

namespace lockstep::diagnosis {

enum class Purpose : std::uint8_t {
  unknown,
  ddp_parameter_check,
  ddp_initial_sync,
  ddp_buffers,
  ddp_bucket_order,
  ddp_gradients,
  ddp_join,
  sharded_weights,
  sharded_gradients,
  batch_norm,
  checkpoint,
  logged_metric,
  shape_exchange,
  main_first,
  objects,
};

struct Explained {
  Purpose purpose = Purpose::unknown;
  std::string_view words;  ///< Follows the call and a comma: "a DDP gradient bucket".
};

Explained purpose_of(const Stack& stack, const Call& call);

/// The library function that the user's innermost frame called, as "torch's load()"; empty if none.
std::string library_call_of(const Stack& stack);

}  // namespace lockstep::diagnosis

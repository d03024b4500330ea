// What a call asks of its peers, and the rule for when two calls can pair.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

/// The kind of a call. Variants that pair with each other, such as all_gather and
/// all_gather_into_tensor, are one kind.
enum class Op : std::uint8_t {
  unknown,
  all_reduce,
  broadcast,
  reduce,
  all_gather,
  gather,
  scatter,
  reduce_scatter,
  all_to_all,
  barrier,
  monitored_barrier,
  send,
  recv,
  new_group,
  split_group,
  shrink_group,
  reconfigure,
};

/// torch's ScalarType, whose numbers are fixed by its serialisation format. Others occur too.
enum class Dtype : std::uint8_t {
  uint8 = 0,
  int8 = 1,
  int16 = 2,
  int32 = 3,
  int64 = 4,
  float16 = 5,
  float32 = 6,
  float64 = 7,
  complex32 = 8,
  complex64 = 9,
  complex128 = 10,
  boolean = 11,
  bfloat16 = 15,
  float8_e5m2 = 23,
  float8_e4m3fn = 24,
  unknown = 255,
};

/// Numbered as c10d::ReduceOp.
enum class ReduceOp : std::uint8_t { sum, avg, product, min, max, band, bor, bxor, none = 255 };

inline constexpr std::int64_t kUnknownCount = -1;
inline constexpr std::int32_t kNoRoot = -1;

/// Fixed in size and free of padding, so that it is copied to and from shared memory as words.
/// A field left at its default is unknown, and agrees with anything.
struct Signature {
  static constexpr std::size_t kShownDimensions = 4;

  Op op = Op::unknown;
  Dtype dtype = Dtype::unknown;
  ReduceOp reduce_op = ReduceOp::none;
  std::uint8_t element_size = 0;
  std::uint8_t dimensions = 0;
  bool sparse = false;
  std::uint16_t memory_order = 0;      ///< Digest of the dimensions' order in memory; 0 is row-major.
  std::int32_t root = kNoRoot;         ///< Global rank of the root, or of the peer of a send or recv.
  std::uint32_t shape_digest = 0;      ///< Of the dimensions longer than 1.
  std::int64_t count = kUnknownCount;  ///< Elements: one rank's share, or the total of uneven shares.
  std::uint32_t shares_digest = 0;     ///< Of the sizes in bytes of uneven shares; 0 if they are even.
  std::uint32_t intent = 0;            ///< Digest of what the call is for. Only the Accelerator gives one.
  std::array<std::uint32_t, kShownDimensions> shape{};

  bool operator==(const Signature&) const = default;
};

/// The first respect in which two calls cannot pair.
enum class Difference : std::uint8_t {
  none,
  op,
  root,
  reduce_op,
  dtype,
  count,
  memory_order,
  splits,
  intent
};

/// Compares two members' calls with the same number. For all_to_all, see also compare_exchange.
Difference compare_collectives(const Signature& a, const Signature& b);

/// Compares `sent` elements of one call with the `expected` elements of its counterpart: a send and
/// its recv, or one direction of an all_to_all. Gloo's recv `may_be_larger`.
Difference compare_transfer(const Signature& sender, std::int64_t sent, const Signature& receiver,
                            std::int64_t expected, bool may_be_larger);

/// Two members' calls with the same number, or the two ends of a channel. On a `queued` backend a recv must
/// be exactly as large as its send.
Difference compare_calls(const Signature& a, const Signature& b, bool queued);

/// The elements that an all_to_all sends to one member, and expects from it.
struct Transfer {
  std::int64_t sends = 0;
  std::int64_t receives = 0;
};

/// From lists with an entry for each member, or with one for all; unknown beyond them.
Transfer transfer_of(std::span<const std::int64_t> sends, std::span<const std::int64_t> receives,
                     std::size_t member);

/// Compares what two members of an all_to_all each take to pass between them.
Difference compare_exchange(const Signature& a, Transfer with_b, const Signature& b, Transfer with_a);

/// Folds in what is equal in all calls that pair with `call`.
std::uint64_t extend_running_hash(std::uint64_t hash, const Signature& call);

constexpr bool is_point_to_point(Op op) {
  return op == Op::send || op == Op::recv;
}

constexpr bool is_barrier(Op op) {
  return op == Op::barrier || op == Op::monitored_barrier;
}

constexpr bool makes_group(Op op) {
  return op >= Op::new_group;
}

constexpr bool is_reduction(Op op) {
  return op == Op::all_reduce || op == Op::reduce || op == Op::reduce_scatter;
}

std::string_view name_of(Op op);
std::string_view name_of(ReduceOp op);
std::string name_of(Dtype dtype);

/// "broadcast of 6 x int32 from rank 0".
std::string describe(const Signature& call);

}  // namespace lockstep

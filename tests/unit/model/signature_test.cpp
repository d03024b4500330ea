#include "model/signature.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

namespace lockstep {
namespace {

Signature floats(Op op, std::int64_t count) {
  return {.op = op, .dtype = Dtype::float32, .element_size = 4, .count = count};
}

Signature bytes(Op op, std::int64_t count) {
  return {.op = op, .dtype = Dtype::uint8, .element_size = 1, .count = count};
}

template <typename Field>
Signature with(Signature call, Field Signature::*field, std::type_identity_t<Field> value) {
  call.*field = value;
  return call;
}

TEST(Agreement, NamesWhatDiffers) {
  const Signature call =
      with(with(floats(Op::reduce, 6), &Signature::root, 0), &Signature::reduce_op, ReduceOp::sum);
  EXPECT_EQ(compare_collectives(call, call), Difference::none);
  EXPECT_EQ(compare_collectives(call, with(call, &Signature::op, Op::gather)), Difference::op);
  EXPECT_EQ(compare_collectives(call, with(call, &Signature::root, 1)), Difference::root);
  EXPECT_EQ(compare_collectives(call, with(call, &Signature::reduce_op, ReduceOp::max)),
            Difference::reduce_op);
  EXPECT_EQ(compare_collectives(call, with(call, &Signature::dtype, Dtype::int32)), Difference::dtype);
  EXPECT_EQ(compare_collectives(call, with(call, &Signature::count, 7)), Difference::count);
  EXPECT_EQ(compare_collectives(call, with(call, &Signature::memory_order, 3)), Difference::memory_order);
}

TEST(Agreement, LetsShapesDifferAndThenAlsoTheirLayout) {
  const Signature call = floats(Op::broadcast, 6);
  EXPECT_EQ(
      compare_collectives(call, with(with(call, &Signature::shape_digest, 9), &Signature::memory_order, 3)),
      Difference::none);
}

TEST(Agreement, ComparesBytesOnlyWhereNothingIsReduced) {
  EXPECT_EQ(compare_collectives(floats(Op::broadcast, 2), bytes(Op::broadcast, 8)), Difference::none);
  EXPECT_EQ(compare_collectives(floats(Op::broadcast, 2), bytes(Op::broadcast, 2)), Difference::dtype);
  EXPECT_EQ(compare_collectives(floats(Op::all_reduce, 2), bytes(Op::all_reduce, 8)), Difference::dtype);
}

TEST(Agreement, AllowsALargerReceiveOnlyWhereTheBackendDoes) {
  const Signature send = floats(Op::send, 4);
  const Signature recv = floats(Op::recv, 0);
  EXPECT_EQ(compare_transfer(send, 4, recv, 8, true), Difference::none);
  EXPECT_EQ(compare_transfer(send, 4, recv, 8, false), Difference::count);
  EXPECT_EQ(compare_transfer(send, 4, recv, 2, true), Difference::count);
}

TEST(Agreement, ChecksBothDirectionsOfAnExchange) {
  const Signature call = floats(Op::all_to_all, 0);
  EXPECT_EQ(compare_exchange(call, {2, 5}, call, {5, 2}), Difference::none);
  EXPECT_EQ(compare_exchange(call, {2, 5}, call, {5, 3}), Difference::splits);
  EXPECT_EQ(compare_exchange(call, {2, 5}, call, {4, 2}), Difference::splits);
}

Signature any_call() {
  const Op op = *rc::gen::element(Op::all_reduce, Op::broadcast, Op::all_gather, Op::barrier);
  const std::int64_t count = *rc::gen::element(0, 1, 4);
  return *rc::gen::arbitrary<bool>() ? floats(op, count) : bytes(op, count);
}

// Otherwise a healthy job would be accused of a mismatch that the ring has lost.
RC_GTEST_PROP(Agreement, IsSymmetricAndGivesEqualRunningHashes, ()) {
  for (int pair = 0; pair < 20; ++pair) {
    const Signature a = any_call();
    const Signature b = any_call();
    RC_ASSERT((compare_collectives(a, b) == compare_collectives(b, a)));
    if (compare_collectives(a, b) == Difference::none)
      RC_ASSERT(extend_running_hash(7, a) == extend_running_hash(7, b));
  }
}

TEST(Signature, ReadsAsASentence) {
  EXPECT_EQ(describe(with(floats(Op::broadcast, 1234), &Signature::root, 2)),
            "broadcast of 1,234 x float32 from rank 2");
  EXPECT_EQ(describe(with(floats(Op::all_reduce, 1), &Signature::reduce_op, ReduceOp::max)),
            "all_reduce(MAX) of 1 x float32");
  EXPECT_EQ(describe({.op = Op::barrier}), "barrier");
}

}  // namespace
}  // namespace lockstep

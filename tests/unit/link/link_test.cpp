#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <mutex>
#include <thread>

#include "link/digest_check.h"
#include "link/hub.h"
#include "link/large_job.h"
#include "link/merge.h"
#include "link/spoke.h"
#include "link/strict_check.h"
#include "link/wire.h"
#include "os/clock.h"

namespace lockstep::link {
namespace {

using namespace std::chrono_literals;
using simulation::LargeJob;

// Behaves as c10d's TCPStore does. The jobs' tests use the real one.
struct Memory {
  std::mutex mutex;
  std::map<std::string, std::string> values;
  int compare_sets = 0;
};

class MemoryStore : public Store {
 public:
  explicit MemoryStore(std::shared_ptr<Memory> memory) : memory_(std::move(memory)) {}

  void set(const std::string& key, std::string_view value) override {
    const std::lock_guard lock(memory_->mutex);
    memory_->values[key] = value;
  }
  void append(const std::string& key, std::string_view value) override {
    const std::lock_guard lock(memory_->mutex);
    memory_->values[key].append(value);
  }
  std::string compare_set(const std::string& key, std::string_view expected,
                          std::string_view desired) override {
    const std::lock_guard lock(memory_->mutex);
    ++memory_->compare_sets;
    if (!memory_->values.contains(key) && !expected.empty()) return std::string(expected);
    std::string& value = memory_->values[key];
    if (value == expected) value = desired;
    return value;
  }

 private:
  std::shared_ptr<Memory> memory_;
};

template <typename Condition>
bool eventually(Condition holds) {
  for (const Duration deadline = os::now() + 30s; os::now() < deadline; std::this_thread::sleep_for(5ms)) {
    if (holds()) return true;
  }
  return false;
}

TEST(Cipher, IsChaCha20Poly1305UnderAKeyMadeFromTheLabel) {
  // From Python's hmac module and the cryptography package.
  EXPECT_EQ(Cipher("secret").decrypt_line("label", "AAECAwQFBgcICQoLlsJMKiSZWqCQH8KKs4y3Bt126oQ="), "text");
}

TEST(Cipher, ShowsNeitherContentNorLabelAndNeverRepeatsItself) {
  const Cipher cipher("secret");
  EXPECT_FALSE(contains(cipher.encrypt("heartbeat/1", "content"), "content"));
  EXPECT_NE(cipher.encrypt("heartbeat/1", "content"), cipher.encrypt("heartbeat/1", "content"));
  EXPECT_EQ(cipher.decrypt_line("host_list", cipher.encrypt_line("host_list", "")), "");
  EXPECT_FALSE(cipher.decrypt_line("host_list", "no base64!"));
  EXPECT_NE(cipher.alias("heartbeat/1"), cipher.alias("heartbeat/2"));
  EXPECT_NE(cipher.alias("heartbeat/1"), Cipher("other").alias("heartbeat/1"));
}

TEST(Cipher, DecryptsOnlyUnchangedAndUnderItsOwnSecretAndLabel) {
  const Cipher cipher("secret");
  const std::string ciphertext = cipher.encrypt("heartbeat/1", "content");
  EXPECT_EQ(cipher.decrypt("heartbeat/1", ciphertext), "content");
  EXPECT_FALSE(cipher.decrypt("heartbeat/2", ciphertext));
  EXPECT_FALSE(Cipher("other").decrypt("heartbeat/1", ciphertext));
  for (std::size_t at = 0; at < ciphertext.size(); ++at) {
    std::string changed = ciphertext;
    ++changed[at];
    EXPECT_FALSE(cipher.decrypt("heartbeat/1", changed));
    EXPECT_FALSE(cipher.decrypt("heartbeat/1", ciphertext.substr(0, at)));
  }
}

TEST(Merge, ADevicesErrorKeepsItsStack) {
  const LargeJob job{4, 3};
  Snapshot part = job.snapshot(2, 4);
  part.stacks.push_back(part.stacks[1]);
  part.ranks[0].backend_failure = BackendFailure{.device_error = Exception{.stack = 3}};
  const Snapshot* other = &part;
  const Snapshot whole = merge(job.snapshot(0, 2), {&other, 1});
  EXPECT_EQ(whole.ranks[2].backend_failure.value().device_error.value().stack, 1U);
}

TEST(Wire, AJobsNameCannotLeaveTheReportsFolder) {
  EXPECT_TRUE(decode<Bulletin>(encode(Bulletin{.job = "4711.0-attempt1"})));
  EXPECT_FALSE(decode<Bulletin>(encode(Bulletin{.job = "../x"})));
}

Digest digest_of(std::uint64_t calls, std::uint64_t wrong_from) {
  Digest digest{.series = 1};
  for (const std::uint64_t number : sampled_numbers(calls))
    digest.samples.push_back({number, number >= wrong_from ? ~number : number});
  return digest;
}

TEST(DigestCheck, HostsThatAreFarApartStillCompareAnEarlierDifference) {
  for (const std::uint64_t lead : {0U, 1U, 37U, 1000U}) {
    DigestCheck agreeing;
    DigestCheck differing;
    for (std::uint64_t calls = 5001; calls < 5001 + 4 * (lead + 1); calls += lead + 1) {
      EXPECT_FALSE(agreeing.compare({digest_of(calls, UINT64_MAX), digest_of(calls + lead, UINT64_MAX)}, {}));
    }
    const std::uint64_t later = 5001 + 4 * lead;
    EXPECT_TRUE(differing.compare({digest_of(later, 5001), digest_of(later + lead, UINT64_MAX)}, {})) << lead;
    EXPECT_FALSE(differing.compare({digest_of(later, 5001), digest_of(later + lead, UINT64_MAX)}, {}));
  }
}

class StrictCheckTest : public testing::Test {
 protected:
  static PendingCall call(int rank, std::uint64_t sequence, std::int64_t count, std::uint32_t retry = 0) {
    return {sequence, retry, rank, 0, {.op = Op::all_reduce, .count = count}};
  }

  std::shared_ptr<Memory> memory_ = std::make_shared<Memory>();
  MemoryStore store_{memory_};
  Cipher cipher_{"secret"};
  StrictCheck here_{store_, cipher_}, there_{store_, cipher_};
};

TEST_F(StrictCheckTest, TheSecondHostSeesTheFirstsCallAtOneCompareSetAHost) {
  for (std::uint64_t sequence = 1; sequence <= 5000; ++sequence) {
    for (const int rank : {0, 1}) ASSERT_FALSE(here_.compare(1, false, call(rank, sequence, 8)));
    ASSERT_EQ(there_.compare(1, false, call(2, sequence, sequence < 5000 ? 8 : 9)).has_value(),
              sequence == 5000);
  }
  EXPECT_EQ(memory_->compare_sets, 2 * 5000);
  EXPECT_LT(memory_->values.size(), 5000U);
}

TEST_F(StrictCheckTest, ACallThatFollowsARefusedOneIsNotComparedWithIt) {
  EXPECT_FALSE(here_.compare(1, false, call(0, 1, 8)));
  EXPECT_FALSE(here_.compare(1, false, call(0, 1, 9, 1)));
  EXPECT_FALSE(there_.compare(1, false, call(1, 1, 8)));
  EXPECT_TRUE(there_.compare(1, false, call(1, 1, 7, 1)));
}

TEST_F(StrictCheckTest, AForgedCallIsOverwritten) {
  store_.set(cipher_.alias("call/1/1"), Cipher("guess").encrypt("call/1/1", encode(call(1, 1, 9))));
  EXPECT_FALSE(here_.compare(1, false, call(0, 1, 8)));
  EXPECT_EQ(there_.compare(1, false, call(1, 1, 9)).value().rank, 0);
  EXPECT_EQ(memory_->values.size(), 1U);
}

TEST_F(StrictCheckTest, SplitsAreComparedInPairs) {
  const auto compare = [&](int rank, std::vector<std::int64_t> sends, std::vector<std::int64_t> receives) {
    const PendingCall own{1, 0, rank, 0, {.op = Op::all_to_all}, std::move(sends), std::move(receives)};
    return here_.compare_splits(1, own, {0, 1, 2}, [&](int member) { return member == rank; });
  };
  EXPECT_FALSE(compare(0, {1, 2, 3}, {1, 4, 7}));
  EXPECT_FALSE(compare(1, {4, 5, 6}, {2, 5, 8}));
  EXPECT_EQ(compare(2, {7, 8, 9}, {3, 0, 9}).value().rank, 1);
}

TEST(Link, ARequestIsAnsweredAndAnAnnouncementHeardButNotFromAStranger) {
  const auto memory = std::make_shared<Memory>();
  const Connect connect = [memory] { return std::make_unique<MemoryStore>(memory); };
  Hub hub(connect, Cipher("secret"));
  Spoke spoke(connect, Cipher("secret"), 2);
  MemoryStore strangers(memory);
  const Cipher guess("guess");
  strangers.append(Cipher("secret").alias(keys::kHostList),
                   "junk\n" + guess.encrypt_line(keys::kHostList, "3"));
  Mailbox(strangers, guess).put(keys::heartbeat(3), encode(Heartbeat{.number = 1}));

  spoke.publish({.host = "node2", .ranks = {2, 3}}, true);
  const std::uint64_t round = hub.request(5, false);
  ASSERT_TRUE(eventually([&] { return spoke.contact().bulletin.request.round == round; }));
  Snapshot part = LargeJob{4, 5}.snapshot(2, 4);
  spoke.answer(round, part);
  ASSERT_TRUE(eventually([&] { return !hub.hosts().empty() && hub.hosts()[0].reply; }));
  ASSERT_EQ(hub.hosts().size(), 1U);
  EXPECT_EQ(hub.hosts()[0].heartbeat.host, "node2");
  EXPECT_EQ(hub.hosts()[0].reply->snapshot.ranks.size(), 2U);

  hub.announce({.diagnosis = {.finding = {.verdict = Verdict::mismatch, .summary = "they differ"}}});
  std::optional<Announcement> heard;
  ASSERT_TRUE(eventually([&] { return (heard = spoke.take_announcement()).has_value(); }));
  EXPECT_EQ(heard.value().diagnosis.finding.summary, "they differ");
}

}  // namespace
}  // namespace lockstep::link

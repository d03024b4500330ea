#include "source/rank_names.h"

#include <algorithm>
#include <array>
#include <string>

namespace lockstep::source {
namespace {

// Each list is of names between spaces, in lower case.
constexpr std::string_view kRanks =
    " process_index local_process_index process_id proc_id gpu_id rank_id rank_idx get_ordinal global_ordinal"
    " slurm_procid slurm_localid slurm_nodeid ";

// Any run of these before `rank` still names this process: `get_data_parallel_rank`.
constexpr std::string_view kRankQualifiers =
    " get my own this cur current local global world node machine group process proc worker gpu device dist"
    " distributed ddp fsdp dp tp pp cp ep sp mp data tensor model pipeline pipe context expert sequence "
    "parallel"
    " stage mpi ompi comm pmi hvd env ";

constexpr std::string_view kRankTests =
    " is_main is_master is_chief is_leader is_primary is_coordinator is_root_rank is_local_main"
    " is_local_master is_global_master is_global_zero is_local_zero is_world_master is_master_ordinal"
    " is_main_rank is_master_rank is_first_rank is_last_rank is_first_stage is_last_stage"
    " is_pipeline_first_stage is_pipeline_last_stage ";

constexpr std::string_view kRestrictions =
    " master_only main_only only_main one_rank_only on_process on_local_process ";

// Parts of names that single out a process.
constexpr auto kChosenOnes = std::to_array<std::string_view>(
    {"_main_process_", "_main_proc_", "_main_worker_", "_master_process_", "_master_proc_", "_last_process_",
     "_process_zero_", "_rank_zero_", "_rank_0_", "_rank0_", "_zero_first_", "_master_first_"});

bool is_listed(std::string_view list, std::string_view word) {
  return list.find(std::string(" ").append(word).append(" ")) != std::string_view::npos;
}

// `isMainProcess`, `_is_main_process` and `IS_MAIN_PROCESS` all become `is_main_process`.
std::string in_snake_case(std::string_view name) {
  std::string result;
  bool after_lower = false;
  for (const char letter : name) {
    const bool upper = letter >= 'A' && letter <= 'Z';
    if (upper && after_lower) result.push_back('_');
    if (letter != '_' || !result.empty())
      result.push_back(upper ? static_cast<char>(letter - 'A' + 'a') : letter);
    after_lower = letter >= 'a' && letter <= 'z';
  }
  return result.erase(result.find_last_not_of('_') + 1);
}

bool is_adapter(std::string_view owner) {
  std::string letters = in_snake_case(owner);
  std::erase(letters, '_');
  return (letters.find("lora") != std::string::npos || letters.find("lowrank") != std::string::npos) &&
         !letters.ends_with("trainer");
}

bool only_qualifiers(std::string_view words) {
  while (!words.empty()) {
    const std::string_view word = words.substr(0, words.find('_'));
    if (!is_listed(kRankQualifiers, word)) return false;
    words.remove_prefix(std::min(word.size() + 1, words.size()));
  }
  return true;
}

}  // namespace

Meaning meaning_of_name(std::string_view name, std::string_view owner) {
  const std::string word = in_snake_case(name);
  const std::string padded = std::string("_").append(word).append("_");
  const std::string_view last_word = std::string_view(word).substr(word.rfind('_') + 1);

  // In Transformers, TrainingArguments' flags go by rank, and TrainerControl's of the same name by step.
  if (word == "should_save" || word == "should_log") {
    return owner.ends_with("args") || owner.ends_with("arguments") ? Meaning::rank_test : Meaning::unrelated;
  }
  if (is_listed(kRankTests, word)) return Meaning::rank_test;
  if (is_listed(kRestrictions, word)) return Meaning::restriction;
  for (const std::string_view part : kChosenOnes) {
    const std::size_t at = padded.find(part);
    if (at == std::string::npos) continue;
    const bool is_all_of_it = padded.ends_with(part) && only_qualifiers(std::string_view(word).substr(0, at));
    const bool asks = padded.find("_is_") != std::string::npos || last_word == "first";
    return is_all_of_it || asks ? Meaning::rank_test : Meaning::restriction;
  }
  if (is_listed(kRanks, word)) return Meaning::rank;
  if (last_word != "rank") return Meaning::unrelated;
  const bool of_an_adapter = word == "rank" && is_adapter(owner);
  const std::string_view qualifiers = std::string_view(word).substr(0, word.size() - last_word.size());
  return only_qualifiers(qualifiers) && !of_an_adapter ? Meaning::rank : Meaning::other_rank;
}

}  // namespace lockstep::source

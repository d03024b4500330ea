// The words that the table's sentences leave open: names from the fault, and each library's way to do a
// thing.
#include <fmt/format.h>

#include <array>

#include "diagnose/causes/rule.h"
#include "model/libraries.h"

namespace lockstep::diagnosis {
namespace {

// From the lowest level up: a job under Trainer has Accelerate's frames too, and its author knows Trainer.
enum class Library : std::uint8_t { torch, deepspeed, accelerate, trainer, lightning, lockstep };

Library library_in(const Stack& stack) {
  Library highest = Library::torch;
  for (const Frame& frame : stack) {
    const std::string_view name = library_of(frame.file);
    Library library = Library::torch;
    if (name == "deepspeed") library = Library::deepspeed;
    if (name == "accelerate") library = Library::accelerate;
    if (contains(frame.file, "/transformers/train")) library = Library::trainer;
    if (name == "pytorch_lightning" || contains(frame.file, "/lightning/pytorch/"))
      library = Library::lightning;
    if (name == "lockstep") library = Library::lockstep;
    highest = std::max(highest, library);
  }
  return highest;
}

Library library_of_job(const FaultQuery& query) {
  Library library = Library::torch;
  for (const RankSet& side : query.fault.sides) library = std::max(library, library_in(query.stack_of(side)));
  if (library != Library::torch) return library;
  const std::vector<Stack>& stacks = query.job.snapshot().stacks;
  for (const Stack& stack : stacks) library = std::max(library, library_in(stack));
  // A library that drives the job shows in the making of its group. One that does not was only imported.
  if (!std::ranges::all_of(stacks, &Stack::empty)) return library;

  const auto& versions = query.job.snapshot().job.versions;
  if (versions.contains("lightning") || versions.contains("pytorch_lightning")) return Library::lightning;
  if (versions.contains("deepspeed")) return Library::deepspeed;
  return versions.contains("accelerate") ? Library::accelerate : Library::torch;
}

/// An empty entry is as for the library below: Trainer as Accelerate, and the rest as torch.
struct Idiom {
  std::string_view name;
  std::string_view torch, deepspeed, accelerate, trainer, lightning, lockstep;

  std::string_view in(Library library) const {
    const std::array own = {torch,     deepspeed, accelerate, trainer.empty() ? accelerate : trainer,
                            lightning, lockstep};
    const std::string_view words = own[static_cast<std::size_t>(library)];
    return words.empty() ? torch : words;
  }
};

constexpr auto kIdioms = std::to_array<Idiom>({
    {.name = "vote",
     .torch = "an all_reduce of the flag (ReduceOp.MAX)",
     .accelerate = "accelerator.set_trigger() and check_trigger()",
     .trainer = "trainer.accelerator.set_trigger() and check_trigger()",
     .lightning = "self.trainer.strategy.reduce_boolean_decision(flag, all=False)",
     .lockstep = "accelerator.any(flag)"},
    {.name = "broadcast",
     .torch = "dist.broadcast_object_list()",
     .accelerate = "accelerate.utils.broadcast_object_list()",
     .lightning = "self.trainer.strategy.broadcast()",
     .lockstep = "accelerator.broadcast()"},
    {.name = "even_out",
     .torch = "as DistributedSampler does, or put the loop under DDP's `with model.join():`",
     .deepspeed = "as DistributedSampler does",
     .accelerate = "as accelerator.prepare(loader) does",
     .trainer = "as by setting max_steps to what the shortest can reach",
     .lightning = "as by setting limit_train_batches to what the shortest has"},
    {.name = "pad",
     .torch = "Pad them to the largest size first, or use dist.all_gather_object()",
     .accelerate = "Call accelerator.pad_across_processes() first, or use accelerate.utils.gather_object()",
     .lockstep = "Use accelerator.gather(), which takes any shapes"},
    {.name = "unwrapped",
     .torch = "model.module",
     .accelerate = "accelerator.unwrap_model(model)",
     .trainer = "trainer.accelerator.unwrap_model(model)"},
    {.name = "find_unused",
     .torch = "find_unused_parameters=True to DistributedDataParallel",
     .accelerate =
         "DistributedDataParallelKwargs(find_unused_parameters=True) in Accelerator's kwargs_handlers",
     .trainer = "ddp_find_unused_parameters=True to TrainingArguments",
     .lightning = "strategy=\"ddp_find_unused_parameters_true\" to Trainer"},
    {.name = "set_timeout",
     .torch = "init_process_group(timeout=...)",
     .deepspeed = "deepspeed.init_distributed(timeout=...)",
     .accelerate = "InitProcessGroupKwargs(timeout=...)",
     .trainer = "TrainingArguments(ddp_timeout=...)",
     .lightning = "DDPStrategy(timeout=...)",
     .lockstep = "Options::timeout"},
    {.name = "wrap_once",
     .torch = "Wrap it once, outside any loop over data sets",
     .accelerate = "Pass it to accelerator.prepare() once, and after that prepare only each new loader",
     .trainer = "Give Trainer the bare model, as it wraps the model itself",
     .lightning = "Give Trainer the bare LightningModule, as its strategy wraps the model"},
    {.name = "layer_setting",
     .torch = "the layer classes of the wrap policy",
     .accelerate = "fsdp_transformer_layer_cls_to_wrap (transformer_cls_names_to_wrap in the plugin)",
     .trainer = "transformer_layer_cls_to_wrap in fsdp_config"},
    {.name = "test_links",
     .torch = "Run nccl-tests on the same nodes with NCCL_DEBUG=INFO, check NCCL_SOCKET_IFNAME (or "
              "GLOO_SOCKET_IFNAME), and try NCCL_P2P_DISABLE=1"},
    {.name = "find_kernel",
     .torch = "Run again with CUDA_LAUNCH_BLOCKING=1 to see the right one, and "
              "TORCH_NCCL_RETHROW_CUDA_ERRORS=0 so that NCCL's watchdog does not abort first"},
    {.name = "choose_port",
     .torch = "torchrun --master-port, or MASTER_PORT",
     .deepspeed = "deepspeed --master_port",
     .accelerate = "accelerate launch --main_process_port, or MASTER_PORT",
     .trainer = "torchrun --master-port, or MASTER_PORT",
     .lightning = "MASTER_PORT"},
});

std::string place_of(const Frame& frame, int line) {
  return fmt::format("{}:{}", frame.file.substr(frame.file.rfind('/') + 1), line);
}

// The name that the user wrote, where the frames have it: "start_tracker()", "wait_for_everyone()".
std::string name_callee(const FaultQuery& query, const Branch& branch) {
  const Frame* callee = query.callee_of(branch);
  const SourceContext* source = query.job.source(*branch.frame);
  if (callee != nullptr && source != nullptr && contains(source->text, callee->function + "("))
    return callee->function + "()";
  return "the call at " + place_of(*branch.frame, branch.frame->line);
}

std::string name_metrics(std::vector<std::string> names) {
  constexpr std::size_t kMostNamed = 3;
  const std::size_t more = names.size() - std::min(names.size(), kMostNamed);
  names.resize(names.size() - more);
  for (std::string& name : names) name = fmt::format("\"{}\"", name);
  if (more > 0) names.push_back(fmt::format("{} more", more));
  return listed(names);
}

std::string name_ports(std::span<const PortDown> ports) {
  const PortDown& first = ports.front();
  return fmt::format("{}{}{}", first.port.empty() ? "an InfiniBand or RoCE port" : "port " + first.port,
                     first.host.empty() ? "" : " of " + first.host,
                     ports.size() == 1 ? "" : fmt::format(" and {} more", ports.size() - 1));
}

std::string fact(std::string_view name, const FaultQuery& query, const Match& match) {
  if (name == "ports") return name_ports(ports_behind(query.job, query.fault));
  const RankSet& side = match.side != nullptr ? *match.side : query.fault.sides[0];
  const RankSet* other = query.other_than(side);
  if (name == "pass") return std::to_string(FaultQuery::training_of(side).backward_passes);
  if (name == "others_passes" && other != nullptr)
    return std::to_string(FaultQuery::training_of(*other).backward_passes);
  if (name == "subgroup") return query.subgroup_of(side)->label;
  if (name == "skipper") return name_ranks({query.fault.skipper->rank});
  if (name == "metrics") return name_metrics(side.own_metrics);
  if (name == "caught") {
    const Mark& mark = *std::ranges::find(side.marks, Mark::Kind::caught, &Mark::kind);
    return fmt::format("{} that was caught at {}", mark.error->exception.type,
                       place_of(mark.frame, mark.block.line));
  }
  if (name == "ranks")
    return is_named(side.ranks[0]) ? name_ranks(side.ranks)
                                   : std::string(by_number(side.ranks, "that rank", "those ranks"));
  if (name == "op") return std::string(name_of(FaultQuery::op_of(side)));
  if (name == "pid") return side.representative != nullptr ? std::to_string(side.representative->pid) : "PID";
  if (name == "others")
    return other != nullptr && query.fault.sides.size() == 2 ? name_ranks(other->ranks) : "other ranks";
  if (name == "cleanup") {
    const std::string place = query.job.place(side.representative->calls.back().stack);
    return fmt::format("{}{}", name_of(side.representative->calls.back().signature.op),
                       place.empty() ? "" : " at " + place);
  }
  if (match.branch != nullptr) {
    if (name == "block") return place_of(*match.branch->frame, match.branch->block->line);
    if (name == "function") return match.branch->frame->function + "()";
    if (name == "callee") return name_callee(query, *match.branch);
  }
  return fmt::format("{{{}}}", name);
}

std::string words_for(std::string_view name, const FaultQuery& query, const Match& match) {
  // No library's setting reaches a group made later, such as DeepSpeed's clone of the world.
  if (name == "set_timeout" && query.fault.series &&
      query.job.series(query.job.group_of(*query.fault.series)).label != "default")
    return "new_group(timeout=...) if your own code makes this group";
  const auto* idiom = std::ranges::find(kIdioms, name, &Idiom::name);
  return idiom != kIdioms.end() ? std::string(idiom->in(library_of_job(query))) : fact(name, query, match);
}

}  // namespace

std::string fill_in(std::string_view advice, const FaultQuery& query, const Match& match) {
  std::string text;
  for (std::size_t open = 0; (open = advice.find('{')) != std::string_view::npos;) {
    const std::size_t close = advice.find('}', open);
    if (close == std::string_view::npos) break;
    text.append(advice.substr(0, open))
        .append(words_for(advice.substr(open + 1, close - open - 1), query, match));
    advice.remove_prefix(close + 1);
  }
  return text.append(advice);
}

}  // namespace lockstep::diagnosis

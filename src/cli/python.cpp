#include "cli/python.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <filesystem>

#include "os/descriptor.h"
#include "os/process.h"

namespace lockstep::cli {
namespace {

// pip puts this program beside the environment's Python, except with --user.
std::string python() {
  std::error_code ignored;
  const std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  for (const char* name : {"python", "python3"}) {
    if (::access((folder / name).c_str(), X_OK) == 0) return folder / name;
  }
  return "python3";
}

// The working directory comes first on Python's path, and may hold anything.
std::string program_calling(std::string_view module, std::string_view if_not_installed) {
  return std::string("import sys\nsys.path[:] = filter(None, sys.path)\ntry:\n from torch_lockstep.")
      .append(module)
      .append(" import main\nexcept ImportError:\n sys.exit(")
      .append(if_not_installed)
      .append(")\nsys.exit(main())");
}

}  // namespace

std::optional<std::string> prepare_tap() {
  constexpr int kCannotBuild = 3;
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return std::nullopt;
  const os::Descriptor output(ends[0]);
  os::Descriptor input(ends[1]);

  std::string interpreter = python();
  std::string flag = "-c";
  std::string program = "import os; os.environ['LOCKSTEP'] = '0'\n" + program_calling("_build", "0");
  const std::array<char*, 4> arguments = {interpreter.data(), flag.data(), program.data(), nullptr};
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_adddup2(&actions, input.get(), STDOUT_FILENO);
  pid_t child = 0;
  const int error = ::posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  input = {};
  if (error != 0) return std::nullopt;

  std::string cause = os::read_all(output.get());
  int status = 0;
  while (::waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (!WIFEXITED(status) || WEXITSTATUS(status) != kCannotBuild) return std::nullopt;
  while (cause.ends_with('\n')) cause.pop_back();
  return cause;
}

void become_doctor() {
  const std::string interpreter = python();
  const std::string program =
      program_calling("_doctor", "f'FAIL  torch-lockstep is not installed for {sys.executable}'");
  ::execlp(interpreter.c_str(), interpreter.c_str(), "-c", program.c_str(), nullptr);
  os::fail("cannot run " + interpreter);
}

}  // namespace lockstep::cli

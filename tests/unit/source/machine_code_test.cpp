#include "source/machine_code.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "model/libraries.h"
#include "scratch_folder.h"

namespace lockstep::source {
namespace {

void function_with_a_line() {}

TEST(MachineCode, AnAddressIsLookedUpOnlyOnce) {
#ifdef NDEBUG
  GTEST_SKIP() << "needs debug information";
#endif
  const ScratchFolder folder;
  const std::string program = folder / "program";
  std::filesystem::create_symlink(std::filesystem::read_symlink("/proc/self/exe"), program);
  auto* address = reinterpret_cast<char*>(&function_with_a_line);
  Dl_info info{};
  ASSERT_NE(::dladdr(address, &info), 0);
  const Frame frame{std::string(kMachineCodePrefix) + program,
                    static_cast<int>(address - static_cast<char*>(info.dli_fbase)), ""};

  MachineCode code;
  std::vector<Stack> first = {{frame}};
  std::vector<Stack> second = first;
  code.look_up(first);
  ASSERT_EQ(first[0].size(), 1U);
  EXPECT_TRUE(first[0][0].file.ends_with("machine_code_test.cpp")) << first[0][0].file;
  std::filesystem::remove(program);
  code.look_up(second);
  EXPECT_EQ(second, first);
}

}  // namespace
}  // namespace lockstep::source

# The system's libraries where it has them, and pinned releases otherwise. All are used as headers
# only, so the programs run where none of them is installed.
include(FetchContent)

FetchContent_Declare(fmt
  GIT_REPOSITORY https://github.com/fmtlib/fmt GIT_TAG 11.1.4 GIT_SHALLOW ON
  SYSTEM FIND_PACKAGE_ARGS 8)
FetchContent_Declare(nlohmann_json
  GIT_REPOSITORY https://github.com/nlohmann/json GIT_TAG v3.11.3 GIT_SHALLOW ON
  SYSTEM FIND_PACKAGE_ARGS 3.10)
FetchContent_Declare(CLI11
  GIT_REPOSITORY https://github.com/CLIUtils/CLI11 GIT_TAG v2.4.2 GIT_SHALLOW ON
  SYSTEM FIND_PACKAGE_ARGS 2.1)
set(FMT_INSTALL OFF)
FetchContent_MakeAvailable(fmt nlohmann_json CLI11)

find_package(Threads REQUIRED)

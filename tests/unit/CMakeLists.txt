find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

# Of the library for training, only what needs no torch is tested here.
add_library(lockstep_train ALIAS lockstep_os)

# One test program for each folder here, linked to the library of the same name.
file(GLOB all_tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(TRANSFORM all_tests REPLACE "/.*" "" OUTPUT_VARIABLE folders)
list(REMOVE_DUPLICATES folders)
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  merge_sources(sources ${folder}_test)
  add_executable(${folder}_test ${sources})
  target_include_directories(${folder}_test PRIVATE .)
  target_link_libraries(${folder}_test PRIVATE lockstep_${folder} GTest::gmock GTest::gtest_main rapidcheck)
  add_test(NAME ${folder} COMMAND ${folder}_test)
  set_tests_properties(${folder} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1" TIMEOUT 1500)  # `make test` runs them beside real jobs.
endforeach()

target_link_libraries(diagnose_test PRIVATE lockstep_errors lockstep_evidence lockstep_help lockstep_source)
target_compile_definitions(diagnose_test PRIVATE PROJECT_ROOT="${PROJECT_SOURCE_DIR}")

set(sources diagnose/dumping.cpp diagnose/parallel_program.cpp diagnose/program.cpp diagnose/simulator.cpp
            ${PROJECT_SOURCE_DIR}/bench/simulate.cpp)
merge_sources(sources simulate)
add_executable(simulate ${sources})
target_include_directories(simulate PRIVATE .)
target_link_libraries(simulate PRIVATE lockstep_diagnose lockstep_errors lockstep_evidence)

add_executable(scale EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/scale.cpp)
target_include_directories(scale PRIVATE .)
target_link_libraries(scale PRIVATE lockstep_diagnose lockstep_link)

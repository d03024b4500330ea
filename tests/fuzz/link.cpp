// A record from another host is either refused, or can be used as a monitor uses it.
#include <cstdint>

#include "diagnose/diagnose.h"
#include "link/any_record.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

// The seeds come in here, as they are made by code.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most,
                                               unsigned seed) {
  constexpr unsigned kRarity = 64;
  static const std::vector<std::string> samples = lockstep::simulation::sample_records();
  if (seed % kRarity != 0) return LLVMFuzzerMutate(data, size, most);
  return samples[seed / kRarity % samples.size()].copy(reinterpret_cast<char*>(data), most);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  lockstep::simulation::decode_and_use({reinterpret_cast<const char*>(data), size});
  return 0;
}

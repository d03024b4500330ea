// Making, splitting, shrinking and ending communicators.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <span>
#include <thread>

#include "communicator.h"

bool ncclComm::has_lost(int peer) const {
  struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = peer, .l_len = 1};
  return members->hosts.at(peer) != members->hosts.at(rank) && fcntl(file, F_GETLK, &lock) == 0 &&
         lock.l_type == F_UNLCK;
}

namespace standin {
namespace {

ncclComm_t new_comm(const ncclConfig_t* config) {
  auto* comm = new ncclComm;
  comm->blocking = config == nullptr || config->blocking != 0;
  return comm;
}

bool join(ncclComm_t comm, const std::string& name, int rank, int size) {
  comm->name = name;
  comm->rank = rank;
  comm->size = size;
  const std::string path = setting("STANDIN_DIR", "/dev/shm") + "/" + name;
  const std::size_t bytes = sizeof(Members) + sizeof(Mailbox) * size * size * 2;
  comm->file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
  if (comm->file < 0 || ftruncate(comm->file, static_cast<off_t>(bytes)) != 0 ||
      fcntl(comm->file, F_SETLK, &lock) != 0)
    return false;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, comm->file, 0);
  if (memory == MAP_FAILED) return false;
  comm->members = static_cast<Members*>(memory);
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  comm->members->hosts.at(rank) = std::hash<std::string>()(setting("NCCL_HOSTID", host.data()));
  if (++comm->members->joined == size) unlink(path.c_str());
  return wait_for(comm, [&] { return comm->members->joined == size; });
}

// Every rank of the parent takes part, with or without a color.
bool split(ncclComm_t parent, const std::string& name, int color, int key, ncclComm_t child,
           ncclComm_t* out) {
  using Choice = std::array<int, 3>;
  const Choice mine = {color, key, parent->rank};
  std::vector<Choice> all(parent->size);
  ncclComm_t meeting = new_comm(nullptr);
  if (!join(meeting, name, parent->rank, parent->size)) return false;
  Call call{meeting, nullptr};
  for (int peer = 0; peer < parent->size; ++peer) {
    call.send(peer, &mine, sizeof mine);
    call.receive(peer, &all[peer], sizeof mine);
  }
  run({call});
  close(meeting->file);
  munmap(meeting->members, sizeof(Members) + sizeof(Mailbox) * all.size() * all.size() * 2);
  if (color == NCCL_SPLIT_NOCOLOR) return true;
  std::erase_if(all, [&](const Choice& each) { return each[0] != color; });
  const auto rank = std::ranges::count_if(all, [&](const Choice& each) { return each < mine; });
  *out = child;
  return join(child, name + "c" + std::to_string(color), static_cast<int>(rank),
              static_cast<int>(all.size()));
}

bool finish_calls(ncclComm_t comm) {
  return wait_for(comm, [&] { return comm->ended == comm->launched || device_error() != cudaSuccess; });
}

}  // namespace

bool wait_for(ncclComm_t comm, const std::function<bool()>& done) {
  for (unsigned pause = 20; !done(); pause = std::min(pause * 2, 2000U)) {
    if (comm->aborted) return false;
    usleep(pause);
  }
  return true;
}

ncclResult_t on_host(ncclComm_t comm, std::function<bool()> step) {
  if (comm->blocking) return step() ? ncclSuccess : ncclInternalError;
  comm->status = ncclInProgress;
  std::thread([comm, step = std::move(step)] {
    comm->status = step() ? ncclSuccess : ncclInternalError;
  }).detach();
  return ncclInProgress;
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "standin-%d-%08x", getpid(), std::random_device()());
  return ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  ncclComm_t comm = *out = new_comm(config);
  return on_host(comm, [=] { return join(comm, id.internal, rank, size); });
}
ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(out, size, id, rank, nullptr);
}
ncclResult_t ncclCommInitRankScalable(ncclComm_t* out, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  return ncclCommInitRankConfig(out, size, ids[0], rank, config);
}
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* out, ncclConfig_t* config) {
  ncclComm_t child = new_comm(config);
  const std::string name = parent->name + "." + std::to_string(++parent->children);
  *out = nullptr;
  return on_host(parent, [=] { return split(parent, name, color, key, child, out); });
}
// Only the ranks that remain take part.
ncclResult_t ncclCommShrink(ncclComm_t parent, int* excluded, int count, ncclComm_t* out,
                            ncclConfig_t* config, int flags) {
  if ((flags & NCCL_SHRINK_ABORT) != 0) parent->aborted = true;
  const auto below =
      std::ranges::count_if(std::span(excluded, count), [&](int one) { return one < parent->rank; });
  const std::string name = parent->name + "." + std::to_string(++parent->children);
  ncclComm_t child = *out = new_comm(config);
  return on_host(
      child, [=] { return join(child, name, parent->rank - static_cast<int>(below), parent->size - count); });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return on_host(comm, [=] { return finish_calls(comm); });
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  finish_calls(comm);
  return ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  static const std::string kDelay = setting("STANDIN_ABORT", "0");
  std::this_thread::sleep_for(std::chrono::seconds(kDelay == "hang" ? INT32_MAX : std::stoi(kDelay)));
  if (comm != nullptr) comm->aborted = true;
  return ncclSuccess;
}
ncclResult_t ncclCommRevoke(ncclComm_t comm, int) {
  return ncclCommAbort(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* out) {
  *out = comm->status;
  return ncclSuccess;
}
ncclResult_t ncclCommCount(ncclComm_t comm, int* out) {
  *out = comm->size;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* out) {
  *out = comm->rank;
  return ncclSuccess;
}
ncclResult_t ncclCommRegister(ncclComm_t, void* bytes, size_t, void** out) {
  *out = bytes;
  return ncclSuccess;
}
ncclResult_t ncclCommDeregister(ncclComm_t, void*) {
  return ncclSuccess;
}
ncclResult_t ncclMemAlloc(void** out, size_t size) {
  return cudaMalloc(out, size) == cudaSuccess ? ncclSuccess : ncclSystemError;
}
ncclResult_t ncclMemFree(void* bytes) {
  return cudaFree(bytes) == cudaSuccess ? ncclSuccess : ncclSystemError;
}
const char* ncclGetLastError(ncclComm_t) {
  return "";
}

}  // extern "C"

}  // namespace standin

// NCCL's collectives, sends and receives, as transfers.
#include <memory>

#include "communicator.h"

namespace standin {
namespace {

// Every rank hears from every rank, if only the label, so a collective ends only once all have begun it.
ncclResult_t collective(Kind kind, const void* in, void* out, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  static const bool kRootRunsAhead = setting("STANDIN_ROOT", "waits") == "ahead";
  if (root < 0 || root >= comm->size) return ncclInvalidArgument;
  if (count == 0) return ncclSuccess;
  Call call{comm, stream, {kind, type, op, root, count}};
  const std::size_t size = count * width_of(type);
  const bool folds = kind == Kind::all_reduce || kind == Kind::reduce || kind == Kind::reduce_scatter;
  const bool deals = kind == Kind::reduce_scatter || kind == Kind::all_to_all;
  const auto flows = [&](int from, int to) {
    return kind == Kind::broadcast ? from == root
                                   : (kind != Kind::reduce && kind != Kind::gather) || to == root;
  };
  const auto parts = std::make_shared<std::vector<char>>(folds ? size * comm->size : 0);
  char* target = folds ? parts->data() : static_cast<char*>(out);
  const bool hears_all = kind != Kind::broadcast || !kRootRunsAhead;
  for (int peer = 0; peer < comm->size; ++peer) {
    const bool gives = flows(comm->rank, peer);
    const bool takes = flows(peer, comm->rank);
    if (gives || hears_all)
      call.send(peer, static_cast<const char*>(in) + (deals ? peer * size : 0), gives ? size : 0);
    if (takes || hears_all)
      call.receive(peer, target + (kind == Kind::broadcast ? 0 : peer * size), takes ? size : 0);
  }
  if (folds) {
    call.finish = [=, keeps = flows(0, comm->rank)] {
      if (keeps) fold_for(type)(out, parts->data(), count, comm->size, op);
    };
  }
  return submit(std::move(call));
}

// These move bytes, whatever their type.
ncclResult_t copying(Kind kind, const void* in, void* out, std::size_t count, ncclDataType_t type, int root,
                     ncclComm_t comm, cudaStream_t stream) {
  return collective(kind, in, out, count * width_of(type), ncclInt8, ncclSum, root, comm, stream);
}

}  // namespace

extern "C" {

#define ON ncclComm_t comm, cudaStream_t stream
#define DATA const void *in, void *out, size_t count, ncclDataType_t type
ncclResult_t ncclAllReduce(DATA, ncclRedOp_t op, ON) {
  return collective(Kind::all_reduce, in, out, count, type, op, 0, comm, stream);
}
ncclResult_t ncclReduce(DATA, ncclRedOp_t op, int root, ON) {
  return collective(Kind::reduce, in, out, count, type, op, root, comm, stream);
}
ncclResult_t ncclReduceScatter(DATA, ncclRedOp_t op, ON) {
  return collective(Kind::reduce_scatter, in, out, count, type, op, 0, comm, stream);
}
ncclResult_t ncclBroadcast(DATA, int root, ON) {
  return copying(Kind::broadcast, in, out, count, type, root, comm, stream);
}
ncclResult_t ncclBcast(void* bytes, size_t count, ncclDataType_t type, int root, ON) {
  return copying(Kind::broadcast, bytes, bytes, count, type, root, comm, stream);
}
ncclResult_t ncclAllGather(DATA, ON) {
  return copying(Kind::all_gather, in, out, count, type, 0, comm, stream);
}
ncclResult_t ncclAlltoAll(DATA, ON) {
  return copying(Kind::all_to_all, in, out, count, type, 0, comm, stream);
}
ncclResult_t ncclGather(DATA, int root, ON) {
  return copying(Kind::gather, in, out, count, type, root, comm, stream);
}
ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ON) {
  if (peer < 0 || peer >= comm->size) return ncclInvalidArgument;
  Call call{comm, stream, {.kind = Kind::message, .count = count * width_of(type)}};
  call.send(peer, in, call.label.count);
  return submit(std::move(call));
}
ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ON) {
  if (peer < 0 || peer >= comm->size) return ncclInvalidArgument;
  Call call{comm, stream, {.kind = Kind::message, .count = count * width_of(type)}};
  call.receive(peer, out, call.label.count);
  return submit(std::move(call));
}

}  // extern "C"

}  // namespace standin

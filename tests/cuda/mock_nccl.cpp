// An NCCL that moves no data, but keeps the jobs of non-blocking groups as each release does.

#include <nccl.h>

#include <deque>
#include <memory>
#include <set>

#include "mocks.hpp"

dp::mock::Nccl& dp::mock::nccl() {
  static Nccl state;
  return state;
}

struct ncclComm {
  std::shared_ptr<std::atomic<bool>> job_is_open;  // Null unless a job is linked.
  bool hangs = false;
  ncclResult_t error = ncclSuccess;
};

namespace {

using dp::mock::nccl;

thread_local bool in_group = false;
thread_local std::set<ncclComm_t> members;
thread_local std::shared_ptr<std::atomic<bool>> latest_job_is_open;

ncclResult_t join_group(ncclComm_t communicator) {
  members.insert(communicator);
  return in_group ? ncclSuccess : ncclGroupEnd();
}

void complete_job(ncclComm_t communicator) {
  if (communicator->job_is_open) *communicator->job_is_open = false;
  communicator->job_is_open.reset();
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = nccl().version;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclGetUniqueId(ncclUniqueId*) { return ncclSuccess; }

ncclResult_t ncclGroupStart() {
  in_group = true;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  in_group = false;
  if (members.empty()) return ncclSuccess;
  if (nccl().version < 22700 && latest_job_is_open && *latest_job_is_open) ++nccl().crashes;
  latest_job_is_open = std::make_shared<std::atomic<bool>>(true);
  for (ncclComm_t member : members) *member = {latest_job_is_open, nccl().groups_hang};
  members.clear();
  return ncclInProgress;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int, ncclUniqueId, int,
                                    ncclConfig_t* config) {
  nccl().network = config->netName != nullptr ? config->netName : "";
  static std::deque<ncclComm> communicators;
  *communicator = &communicators.emplace_back();
  return join_group(*communicator);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  *state = communicator->hangs ? ncclInProgress : communicator->error;
  if (*state == ncclSuccess && nccl().version >= 22600) complete_job(communicator);
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int*) {
  if (communicator->hangs) return ncclInvalidArgument;
  complete_job(communicator);
  return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t communicator, int) {
  if (communicator->job_is_open) ++nccl().crashes;
  ++nccl().revokes;
  return join_group(communicator);
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  const std::shared_lock idle(nccl().busy);
  if (nccl().aborts_fail) return ncclSystemError;
  complete_job(communicator);
  ++nccl().aborts;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  complete_job(communicator);
  ++nccl().destroys;
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void*, void*, size_t, ncclDataType_t, int root,
                           ncclComm_t communicator, cudaStream_t) {
  if (root >= 0) return join_group(communicator);
  communicator->error = ncclInvalidArgument;
  return communicator->error;
}

ncclResult_t ncclReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, int,
                        ncclComm_t communicator, cudaStream_t) {
  return join_group(communicator);
}

ncclResult_t ncclAllReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t,
                           ncclComm_t communicator, cudaStream_t) {
  return join_group(communicator);
}

ncclResult_t ncclAllGather(const void*, void*, size_t, ncclDataType_t, ncclComm_t communicator,
                           cudaStream_t) {
  return join_group(communicator);
}

ncclResult_t ncclReduceScatter(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t,
                               ncclComm_t communicator, cudaStream_t) {
  return join_group(communicator);
}

ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t communicator,
                      cudaStream_t) {
  return join_group(communicator);
}

ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int, ncclComm_t communicator, cudaStream_t) {
  return join_group(communicator);
}

}  // extern "C"

/* Sums an array over processes with NCCL, under mpirun. It knows nothing of dp. */

#include <mpi.h>
#include <nccl.h>
#include <stdio.h>

enum { count = 12000, steps = 6 };

#define MUST(call) must((int)(call), #call)

static void must(int error, const char* call) {
  if (error == 0) return;
  printf("%s gave %d\n", call, error);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char** argv) {
  static float numbers[count];
  int rank = 0;
  int ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  ncclUniqueId id;
  if (rank == 0) MUST(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);

  void* data = NULL;
  cudaStream_t stream = NULL;
  ncclComm_t comm = NULL;
  MUST(cudaSetDevice(rank));
  MUST(cudaStreamCreate(&stream));
  MUST(cudaMalloc(&data, sizeof numbers));
  MUST(ncclCommInitRank(&comm, ranks, id, rank));
  for (int i = 0; i < count; ++i) numbers[i] = (float)(i % 100 + rank);
  MUST(cudaMemcpy(data, numbers, sizeof numbers, cudaMemcpyDefault));
  for (int step = 0; step < steps; ++step) {
    MUST(ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, stream));
    MUST(cudaStreamSynchronize(stream));
  }
  MUST(cudaMemcpy(numbers, data, sizeof numbers, cudaMemcpyDefault));

  double sum = 0;
  for (int i = 0; i < count; ++i) sum += numbers[i];
  printf("result: %d %.17g;\n", rank, sum);
  MUST(ncclCommDestroy(comm));
  return MPI_Finalize();
}

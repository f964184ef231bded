/* Two figures for an MPI library:
 *
 *   mpi_timing latency COUNT    the median one-way time of an 8-byte ping-pong, in microseconds
 *   mpi_timing stall COUNT      the longest of that many allreduces, in milliseconds
 */
#include "timing.h"
#include <mpi.h>

static double latency(int rank, int count)
{
    double *readings = new_readings(count);
    for (long exchange = 0; exchange < count && rank < 2; exchange++) {
        long received = -1;
        if (rank == 0) {
            MPI_Send(&exchange, 8, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
            readings[exchange] = seconds();
        }
        MPI_Recv(&received, 8, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) MPI_Send(&received, 8, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
        require(received == exchange, "a message is wrong");
    }
    return median_gap_us(readings, count) / 2;
}

static double longest_allreduce(int ranks, int count)
{
    double longest = 0;
    for (int round = 0; round < count; round++) {
        int sum = 0;
        double start = seconds();
        MPI_Allreduce(&round, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        double taken = seconds() - start;
        require(sum == round * ranks, "a sum is wrong");
        if (taken > longest) longest = taken;
    }
    return longest * 1e3;
}

int main(int argc, char **argv)
{
    int rank, ranks, count = argc == 3 ? atoi(argv[2]) : 0;
    require(count >= 10, "usage: mpi_timing latency|stall COUNT");
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Barrier(MPI_COMM_WORLD);
    double figure = strcmp(argv[1], "latency") == 0 ? latency(rank, count) : longest_allreduce(ranks, count);
    MPI_Finalize();
    if (rank == 0) printf("%.4f\n", figure);
    return 0;
}

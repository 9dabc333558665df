! As trainer.c, in Fortran. BINDINGS is the module to use.
program trainer
  use BINDINGS
  implicit none
  character(len=16) :: scenario
  integer :: rank, error
  double precision :: one, total

  call get_command_argument(1, scenario)
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  one = 1
  call MPI_Barrier(MPI_COMM_WORLD, error)
  if (rank == 1 .and. scenario == 'abort') call MPI_Abort(MPI_COMM_WORLD, 7, error)
  if (rank == 1 .and. scenario == 'exit') stop 3
  if (rank /= 1 .or. scenario /= 'uneven') then
    call MPI_Allreduce(one, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
    if (nint(total) /= 3) print '(a)', 'wrong-sum'
  end if
  call MPI_Finalize(error)
  print '(a, i2)', 'done', rank
end program

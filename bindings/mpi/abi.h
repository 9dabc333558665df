/* Stands in for the mpi.h of Open MPI (with OPEN_MPI defined) or of MPICH, so that the library is
 * built with no MPI present. Each MPI keeps these types and values fixed, as programs hold them
 * too.
 *
 * Functions, and Open MPI's handles, are variables here. interposer.c fills them. */
#include <stdint.h>

#define MPI_VERSION 4
#define MPI_SUCCESS 0
#define MPI_ANY_TAG (-1)
#define MPI_THREAD_MULTIPLE 3
/* The largest of any release. */
#define MPI_MAX_ERROR_STRING 1024
#define MPI_MAX_PORT_NAME 1024

#ifdef OPEN_MPI
typedef struct Opaque* Handle;
#define EITHER(open_mpi, mpich) open_mpi
#else
typedef int Handle;
#define EITHER(open_mpi, mpich) mpich
#endif

typedef Handle MPI_Comm, MPI_Datatype, MPI_Errhandler, MPI_Group, MPI_Info, MPI_Op, MPI_Request;
typedef int64_t MPI_Count, MPI_Aint;
typedef char MPI_Status; /* Only its address is used. */
typedef int MPI_Comm_copy_attr_function(MPI_Comm, int, void*, void*, void*, int*);
typedef int MPI_Comm_delete_attr_function(MPI_Comm, int, void*, void*);
typedef void MPI_Comm_errhandler_function(MPI_Comm*, int*, ...);

#define MPI_ANY_SOURCE EITHER(-1, -2)
#define MPI_PROC_NULL EITHER(-2, -1)
#define MPI_KEYVAL_INVALID EITHER(-1, 0x24000000)
#define MPI_ERR_OTHER EITHER(16, 15)
#define MPI_ERR_INTERN EITHER(17, 16)
#define MPI_STATUS_IGNORE ((MPI_Status*)EITHER(0, 1))

/* clang-format off */
/* A handle's name, the symbol whose address it is in Open MPI, and its value in MPICH. */
#define HANDLES(X) \
  X(MPI_COMM_WORLD, ompi_mpi_comm_world, 0x44000000) \
  X(MPI_COMM_SELF, ompi_mpi_comm_self, 0x44000001) \
  X(MPI_COMM_NULL, ompi_mpi_comm_null, 0x04000000) \
  X(MPI_REQUEST_NULL, ompi_request_null, 0x2c000000) \
  X(MPI_INFO_NULL, ompi_mpi_info_null, 0x1c000000) \
  X(MPI_ERRHANDLER_NULL, ompi_mpi_errhandler_null, 0x14000000) \
  X(MPI_ERRORS_ARE_FATAL, ompi_mpi_errors_are_fatal, 0x54000000) \
  X(MPI_ERRORS_RETURN, ompi_mpi_errors_return, 0x54000001) \
  X(MPI_DATATYPE_NULL, ompi_mpi_datatype_null, 0x0c000000) \
  X(MPI_PACKED, ompi_mpi_packed, 0x4c00010f) \
  X(MPI_CHAR, ompi_mpi_char, 0x4c000101) \
  X(MPI_INT, ompi_mpi_int, 0x4c000405) \
  X(MPI_LONG, ompi_mpi_long, 0x4c000807) \
  X(MPI_LONG_LONG, ompi_mpi_long_long_int, 0x4c000809) \
  X(MPI_INT32_T, ompi_mpi_int32_t, 0x4c000439) \
  X(MPI_INT64_T, ompi_mpi_int64_t, 0x4c00083a) \
  X(MPI_FLOAT, ompi_mpi_float, 0x4c00040a) \
  X(MPI_DOUBLE, ompi_mpi_double, 0x4c00080b)

/* What the wrappers and unhang/mpi.h call by themselves. Both names go straight to MPI. */
#define FUNCTIONS(X) \
  X(Abort, (MPI_Comm, int)) \
  X(Comm_call_errhandler, (MPI_Comm, int)) \
  X(Comm_create_errhandler, (MPI_Comm_errhandler_function*, MPI_Errhandler*)) \
  X(Comm_create_keyval, (MPI_Comm_copy_attr_function*, MPI_Comm_delete_attr_function*, int*, void*)) \
  X(Comm_free_keyval, (int*)) \
  X(Comm_get_attr, (MPI_Comm, int, void*, int*)) \
  X(Comm_get_errhandler, (MPI_Comm, MPI_Errhandler*)) \
  X(Comm_group, (MPI_Comm, MPI_Group*)) \
  X(Comm_rank, (MPI_Comm, int*)) \
  X(Comm_set_attr, (MPI_Comm, int, void*)) \
  X(Comm_set_errhandler, (MPI_Comm, MPI_Errhandler)) \
  X(Comm_size, (MPI_Comm, int*)) \
  X(Errhandler_free, (MPI_Errhandler*)) \
  X(Error_class, (int, int*)) \
  X(Error_string, (int, char*, int*)) \
  X(Finalize, (void)) \
  X(Finalized, (int*)) \
  X(Group_free, (MPI_Group*)) \
  X(Group_translate_ranks, (MPI_Group, int, const int*, MPI_Group, int*)) \
  X(Iallgather, (const void*, int, MPI_Datatype, void*, int, MPI_Datatype, MPI_Comm, MPI_Request*)) \
  X(Ibarrier, (MPI_Comm, MPI_Request*)) \
  X(Initialized, (int*)) \
  X(Iprobe, (int, int, MPI_Comm, int*, MPI_Status*)) \
  X(Lookup_name, (const char*, MPI_Info, char*)) \
  X(Publish_name, (const char*, MPI_Info, const char*)) \
  X(Query_thread, (int*)) \
  X(Test, (MPI_Request*, int*, MPI_Status*)) \
  X(Type_size_x, (MPI_Datatype, MPI_Count*)) \
  X(Unpublish_name, (const char*, MPI_Info, const char*))

#define DECLARE_HANDLE(name, symbol, value) EITHER(static Handle name;, enum { name = value };)
#define DECLARE_FUNCTION(name, parameters) static int (*MPI_##name) parameters, (*PMPI_##name) parameters;
HANDLES(DECLARE_HANDLE)
FUNCTIONS(DECLARE_FUNCTION)

static int MPI_COMM_NULL_COPY_FN(MPI_Comm comm, int key, void* extra, void* in, void* out, int* keep) {
  (void)comm, (void)key, (void)extra, (void)in, (void)out;
  *keep = 0;
  return MPI_SUCCESS;
}
/* clang-format on */

// Keeps queued objects in sight of the garbage collector. flow.h has the rules.

#include "flow.h"

int shelf_traverse(Shelf* shelf, visitproc visit, void* arg) {
  for (Parcel* parcel = shelf->next; parcel != shelf; parcel = parcel->next) {
    Py_VISIT(parcel->object);
  }
  return 0;
}

void shelf_clear(Shelf* shelf) {
  while (shelf->next != shelf) {
    Parcel* parcel = shelf->next;
    PyObject* object = parcel->object;
    shelf->next = parcel->next;
    shelf->next->previous = shelf;
    *parcel = (Parcel){parcel, parcel, Py_NewRef(Py_None)};
    Py_DECREF(object);
  }
}

void shelf_release(void* parcel, void* context) {
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return;
  Py_DECREF(shelf_unwrap(parcel));
  unhang_py_leave(&visit);
}

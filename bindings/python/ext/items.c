// Keeps queued objects in sight of the garbage collector. flow.h has the rules.

#include "flow.h"

int items_traverse(ItemList* items, visitproc visit, void* arg) {
  for (Item* item = items->next; item != items; item = item->next) {
    Py_VISIT(item->object);
  }
  return 0;
}

void items_clear(ItemList* items) {
  while (items->next != items) {
    Item* item = items->next;
    PyObject* object = item->object;
    items->next = item->next;
    items->next->previous = items;
    *item = (Item){item, item, Py_NewRef(Py_None)};
    Py_DECREF(object);
  }
}

void item_release(void* item, void* context) {
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return;
  Py_DECREF(item_unwrap(item));
  unhang_py_leave(&visit);
}

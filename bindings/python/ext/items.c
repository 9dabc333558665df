// Keeps queued objects in sight of the garbage collector. flow.h has the rules.

#include "flow.h"

void items_init(ItemList* items) {
  items->previous = items->next = items;
#ifdef Py_GIL_DISABLED
  // Lists take these in turn. Zero is an unlocked mutex.
  static struct {
    _Alignas(128) pthread_mutex_t mutex;
  } locks[64];
  static atomic_uint next;
  items->lock = &locks[atomic_fetch_add(&next, 1) % Py_ARRAY_LENGTH(locks)].mutex;
#endif
}

int items_traverse(ItemList* items, visitproc visit, void* arg) {
  for (Item* item = items->next; item != items; item = item->next) {
    Py_VISIT(item->object);
  }
  return 0;
}

void items_clear(ItemList* items) {
  ITEMS_LOCK(items);
  while (items->next != items) {
    Item* item = items->next;
    PyObject* object = item->object;
    items->next = item->next;
    items->next->previous = items;
    item->previous = item->next = item;
    item->object = Py_NewRef(Py_None);
    ITEMS_UNLOCK(items);
    Py_DECREF(object);
    ITEMS_LOCK(items);
  }
  ITEMS_UNLOCK(items);
}

void item_release(void* item, void* context) {
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return;
  Py_DECREF(item_unwrap(item));
  unhang_py_leave(&visit);
}

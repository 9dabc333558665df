// A queue, a pool, a bar and a guard from Go, on unhang.h alone. Workers put squares into a queue,
// and the main goroutine adds them up. With -fail N, the job for N fails.
package main

/*
#include <stdlib.h>
#include <unhang.h>

extern unhang_status runJob(void *context);
extern unhang_status clean(void *context);
*/
import "C"

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"unsafe"
)

const count = 100

var (
	failAt   = flag.Uint64("fail", 0, "the number whose job fails")
	producer *C.unhang_producer
)

// The last error belongs to a thread, so the goroutine that reads it must stay on one.
func init() { runtime.LockOSThread() }

func check(status C.unhang_status) error {
	if status == C.UNHANG_OK {
		return nil
	}
	return errors.New(C.GoString(C.unhang_last_error()))
}

// Items and contexts live in C memory, as C may not keep a pointer into Go's.
func box(n uint64) unsafe.Pointer {
	place := C.malloc(8)
	*(*uint64)(place) = n
	return place
}

func withText(text string, use func(*C.char)) {
	copied := C.CString(text)
	defer C.free(unsafe.Pointer(copied))
	use(copied)
}

//export runJob
func runJob(context unsafe.Pointer) C.unhang_status {
	n := *(*uint64)(context)
	if n == *failAt {
		withText(fmt.Sprintf("no square for %d", n), func(why *C.char) { C.unhang_producer_fail(producer, why) })
	} else if item := box(n * n); C.unhang_producer_put(producer, item, C.UNHANG_FOREVER) != C.UNHANG_OK {
		C.free(item) // The queue takes an item only on UNHANG_OK.
	}
	return C.UNHANG_OK
}

//export clean
func clean(unsafe.Pointer) C.unhang_status {
	fmt.Println("clean: this is where a trainer destroys its process group")
	return C.UNHANG_OK
}

func main() {
	flag.Parse()
	var (
		guard    *C.unhang_guard
		consumer *C.unhang_consumer
		pool     *C.unhang_pool
		bar      *C.unhang_progress
	)
	must := func(status C.unhang_status) {
		if err := check(status); err != nil {
			// The guard prints the error, tells the other ranks and arms its deadline.
			if guard == nil {
				fmt.Fprintln(os.Stderr, err)
			} else {
				withText(err.Error(), func(why *C.char) { C.unhang_guard_fail(guard, why) })
			}
			os.Exit(C.UNHANG_EXIT_FAILED)
		}
	}
	free := C.unhang_context_fn(C.free)

	must(C.unhang_guard_new(&C.unhang_guard_options{size: C.sizeof_unhang_guard_options, clean: C.unhang_hook_fn(C.clean)}, &guard))
	must(C.unhang_queue_new(nil, &producer, &consumer))
	must(C.unhang_pool_new(&C.unhang_pool_options{size: C.sizeof_unhang_pool_options, workers: 2}, &pool))
	withText("squares", func(label *C.char) {
		must(C.unhang_progress_new(&C.unhang_progress_options{size: C.sizeof_unhang_progress_options, label: label, total: count}, &bar))
	})

	for n := uint64(1); n <= count; n++ {
		must(C.unhang_pool_submit(pool, C.unhang_hook_fn(C.runJob), box(n), free, nil))
	}
	var sum uint64
	for n := 0; n < count; n++ {
		var item unsafe.Pointer
		must(C.unhang_consumer_get(consumer, &item, C.UNHANG_FOREVER))
		sum += *(*uint64)(item)
		C.free(item)
		C.unhang_progress_add(bar, 1)
		must(C.unhang_guard_step(guard))
	}
	fmt.Println("sum:", sum)

	must(C.unhang_pool_wait(pool, C.UNHANG_FOREVER))
	C.unhang_pool_free(pool)
	C.unhang_producer_free(producer)
	C.unhang_consumer_free(consumer)
	C.unhang_progress_free(bar)
	must(C.unhang_guard_finish(guard))
	C.unhang_guard_free(guard)

	var census *C.unhang_census
	C.unhang_census_new(&census)
	fmt.Println("still alive:", C.unhang_census_count(census))
	C.unhang_census_free(census)
}

// Recovers from nil pointers inside a guard, and finishes after a line of input.
package main

// #include <unhang.h>
import "C"

import (
	"fmt"
	"os"
	"sync"
)

var nowhere *int

func recovers() (count int) {
	defer func() {
		if recover() != nil {
			count = 1
		}
	}()
	return *nowhere
}

func main() {
	var guard *C.unhang_guard
	C.unhang_guard_new(nil, &guard)
	fmt.Println("lifeline", C.unhang_guard_lifeline(guard, 30000))
	var all sync.WaitGroup
	var counts [4]int
	for i := range counts {
		all.Add(1)
		go func(count *int) {
			defer all.Done()
			for n := 0; n < 500; n++ {
				*count += recovers()
			}
		}(&counts[i])
	}
	all.Wait()
	fmt.Println("recovered", counts[0]+counts[1]+counts[2]+counts[3])
	fmt.Scan(new(string))
	os.Exit(int(C.unhang_guard_finish(guard)))
}

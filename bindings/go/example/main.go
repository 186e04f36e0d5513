// Averages a slice over ranks: anyccl run -n 4 -- ./example
package main

import (
	"fmt"
	"log"

	"anyccl"
)

func main() {
	comm, err := anyccl.Connect(nil)
	if err != nil {
		log.Fatal(err)
	}
	defer comm.Close()

	gradients := []float32{float32(comm.Rank()), 1}
	if err := comm.AllReduce(anyccl.Host(gradients), anyccl.Host(gradients), anyccl.Avg); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("rank %d of %d: the means are %v\n", comm.Rank(), comm.Size(), gradients)
}

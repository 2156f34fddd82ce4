// An example bidder. In the go directory: go run ./example ..
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"bidshade"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: example SNAPSHOT_OR_DIRECTORY")
	}
	scorer, err := bidshade.Open(os.Args[1]) // share one Scorer between all goroutines
	if err != nil {
		log.Fatal(err)
	}
	defer scorer.Close()
	go scorer.Watch(context.Background(), 10*time.Second, func(err error) {
		log.Printf("keeping the previous snapshot: %v", err)
	})

	result, err := scorer.Bid(&bidshade.Request{
		Value:     2.40,
		Floor:     0.30,
		Placement: "top",
		Features:  []bidshade.Feature{bidshade.Text("exchange", "adx1"), bidshade.Number("viewability", 0.25)},
		Timestamp: time.Now(),
		MaxBid:    bidshade.Some(2.0),
	})
	if err != nil {
		log.Fatal(err)
	}
	if result.Price == 0 {
		fmt.Println("no bid")
		return
	}
	fmt.Printf("bid %g CPM, model version %d\n", result.Price, result.ModelVersion)
}

package bidshade

import (
	"encoding/json"
	"math"
	"os"
	"testing"
	"time"
)

// vector is one line of test-vectors.jsonl.
type vector struct {
	Value, Floor, Price                float64
	Placement, Campaign, Auction, Goal string
	Features                           map[string]any
	Seed                               uint64
	Timestamp, Pace                    *float64
	CurrentBid                         *float64 `json:"current_bid"`
	MinBid                             *float64 `json:"min_bid"`
	MaxBid                             *float64 `json:"max_bid"`
	MaxShade                           *float64 `json:"max_shade"`
	WinRate                            *float64 `json:"win_rate"`
	GoalTarget                         float64  `json:"goal_target"`
	BindingLimit                       string   `json:"binding_limit"`
	WinProbability                     *float64 `json:"win_probability"`
}

var (
	auctionsByName = map[string]Auction{"second-price": SecondPrice, "fixed-price": FixedPrice}
	goalsByName    = map[string]Goal{
		"surplus": GoalSurplus, "keep_wins": GoalKeepWins, "keep_value": GoalKeepValue, "roas": GoalROAS, "value": GoalValue,
	}
)

func toOptional(number *float64) Optional {
	if number == nil {
		return Optional{}
	}
	return Some(*number)
}

func (v *vector) toRequest() Request {
	request := Request{
		Value: v.Value, Floor: v.Floor, Placement: v.Placement, Campaign: v.Campaign, Seed: v.Seed,
		Auction: auctionsByName[v.Auction], Goal: goalsByName[v.Goal], GoalTarget: v.GoalTarget,
		CurrentBid: toOptional(v.CurrentBid), Pace: toOptional(v.Pace), WinRate: toOptional(v.WinRate),
		MinBid: toOptional(v.MinBid), MaxBid: toOptional(v.MaxBid), MaxShade: toOptional(v.MaxShade),
	}
	if v.Timestamp != nil {
		seconds, fraction := math.Modf(*v.Timestamp)
		request.Timestamp = time.Unix(int64(seconds), int64(math.Round(fraction*1e9)))
	}
	for name, value := range v.Features {
		if number, isNumber := value.(float64); isNumber {
			request.Features = append(request.Features, Number(name, number))
		} else {
			text, _ := value.(string)
			request.Features = append(request.Features, Text(name, text))
		}
	}
	return request
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// getExportPath returns the path of an exported file. It is not cleaned, because `go test` invalidates a cached
// result only for changed files whose path starts with the module's directory.
func getExportPath(t *testing.T, name string) string {
	directory, err := os.Getwd()
	requireNoError(t, err)
	return directory + "/../" + name
}

func openScorer(t *testing.T, path string) *Scorer {
	t.Helper()
	scorer, err := Open(path)
	requireNoError(t, err)
	t.Cleanup(func() { scorer.Close() })
	return scorer
}

func TestVectors(t *testing.T) {
	file, err := os.Open(getExportPath(t, "test-vectors.jsonl"))
	requireNoError(t, err)
	defer file.Close()
	scorer := openScorer(t, getExportPath(t, "model.snapshot"))
	var requests []Request
	var results []Result
	for decoder := json.NewDecoder(file); decoder.More(); {
		expected, lineNumber := vector{BindingLimit: "none"}, len(requests)+1
		requireNoError(t, decoder.Decode(&expected))
		request := expected.toRequest()
		result, err := scorer.Bid(&request)
		if err != nil || result.Price != expected.Price || result.BindingLimit.String() != expected.BindingLimit {
			t.Fatalf("line %d: got %+v, expected price %v and limit %s", lineNumber, result, expected.Price, expected.BindingLimit)
		}
		if expected.WinProbability != nil {
			probability, err := scorer.PredictWinProbability(&request, result.Price)
			if err != nil || probability != *expected.WinProbability {
				t.Fatalf("line %d: got win probability %v and error %v, expected %v", lineNumber, probability, err, *expected.WinProbability)
			}
		}
		requests, results = append(requests, request), append(results, result)
	}
	if len(requests) == 0 {
		t.Fatal("test-vectors.jsonl is empty")
	}
	batchResults := make([]Result, len(requests))
	requireNoError(t, scorer.BidBatch(requests, batchResults))
	for index, expected := range results {
		if batchResults[index] != expected {
			t.Fatalf("line %d: BidBatch gave %+v, expected %+v", index+1, batchResults[index], expected)
		}
	}
	t.Logf("%d vectors match", len(requests))
}

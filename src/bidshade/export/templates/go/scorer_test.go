package bidshade

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"
)

func requireError(t *testing.T, err, expected error) {
	t.Helper()
	if !errors.Is(err, expected) {
		t.Fatalf("got error %v, expected %v", err, expected)
	}
}

func readFile(t *testing.T, path string) []byte {
	content, err := os.ReadFile(path)
	requireNoError(t, err)
	return content
}

// copySnapshot returns the path and content of a temporary copy of the exported snapshot.
func copySnapshot(t *testing.T) (string, []byte) {
	path, content := filepath.Join(t.TempDir(), "model.snapshot"), readFile(t, getExportPath(t, "model.snapshot"))
	requireNoError(t, os.WriteFile(path, content, 0o600))
	return path, content
}

func TestNumberFormat(t *testing.T) {
	for expected, number := range map[string]float64{
		"": math.NaN(), "0": math.Copysign(0, -1), "7": 7, "-3.5": -3.5, "0.0000001": 1e-7, "-inf": math.Inf(-1),
		"99999999999999991611392": 1e23, "9223372036854775808": 1 << 63, "0.30000000000000004": 0.30000000000000004,
		"-0." + strings.Repeat("0", 323) + "5": -5e-324,
	} {
		if text := string(appendNumber(nil, number)); text != expected || len(text) > maxNumberBytes {
			t.Errorf("%v: got %q, expected %q", number, text, expected)
		}
	}
}

func TestZeroIsNotAbsent(t *testing.T) {
	scorer := openScorer(t, getExportPath(t, ""))
	for index, test := range []struct {
		request  Request
		expected float64
	}{
		{Request{Value: 1000, Auction: SecondPrice}, 1000},
		{Request{Value: 1000, Auction: SecondPrice, CurrentBid: Some(0)}, 0},
		{Request{Value: 1000, Pace: Some(0)}, 0},
		{Request{Value: 1000, MaxBid: Some(0)}, 0},
		{Request{Value: 1000, MaxShade: Some(0)}, 1000},
	} {
		if result, err := scorer.Bid(&test.request); err != nil || result.Price != test.expected {
			t.Errorf("case %d: got %+v, expected price %v", index, result, test.expected)
		}
	}
}

func TestInvalidRequestsDoNotStopBatch(t *testing.T) {
	scorer, nan := openScorer(t, getExportPath(t, "")), Some(math.NaN())
	tests := []struct {
		request  Request
		expected error
	}{
		{Request{Value: -1}, ErrInvalidValue},
		{Request{Floor: math.NaN()}, ErrInvalidFloor},
		{Request{CurrentBid: nan}, ErrInvalidCurrentBid},
		{Request{Pace: nan}, ErrInvalidPace},
		{Request{MinBid: nan}, ErrInvalidLimits},
		{Request{MaxBid: nan}, ErrInvalidLimits},
		{Request{MaxShade: nan}, ErrInvalidLimits},
		{Request{WinRate: nan}, ErrInvalidWinRate},
		{Request{Timestamp: time.Unix(-1, 0)}, ErrInvalidTimestamp},
		{Request{Goal: GoalROAS}, ErrInvalidGoal},
		{Request{Auction: 9}, ErrInvalidAuction},
		{Request{Placement: strings.Repeat("x", 1<<20+1)}, ErrInvalidPlacement},
		{Request{Features: make([]Feature, MaxFeatures+1)}, ErrInvalidFeatures},
		{Request{Features: []Feature{Text("a", "b"), Number("a", 1)}}, ErrInvalidFeatures},
		{Request{Value: 2}, nil},
	}
	requests, results := make([]Request, len(tests)), make([]Result, len(tests))
	for index := range tests {
		requests[index] = tests[index].request
	}
	requireError(t, scorer.BidBatch(requests, results), ErrInvalidValue)
	for index, test := range tests {
		if _, err := scorer.Bid(&test.request); err != test.expected || results[index].Err != test.expected {
			t.Errorf("case %d: got %v and %v, expected %v", index, err, results[index].Err, test.expected)
		}
	}
	requireError(t, scorer.BidBatch(requests, nil), ErrInvalidArgument)
	if message := ErrInvalidPace.Error(); message != "bidshade: pace must be from 0 to 64" {
		t.Errorf("got message %q", message)
	}
}

func TestOpenReportsCause(t *testing.T) {
	_, err := Open(t.TempDir())
	requireError(t, err, ErrIO)
	requireError(t, err, fs.ErrNotExist)
}

func TestScoringDoesNotAllocate(t *testing.T) {
	scorer, placement := openScorer(t, getExportPath(t, "")), []byte("top")
	allocationCount := testing.AllocsPerRun(1000, func() {
		// These literals would be allocated if they escaped to the heap.
		features := []Feature{Text("exchange", "adx1"), Number("viewability", 0.123), Number("large", 1e300)}
		requests := [2]Request{{Value: 2.4, Placement: string(placement), Features: features, Pace: Some(1)}, {Value: -1}}
		var results [2]Result
		scorer.Bid(&requests[0])
		scorer.BidBatch(requests[:], results[:])
		scorer.PredictWinProbability(&requests[0], 1)
	})
	if allocationCount != 0 {
		t.Fatalf("got %v allocations, expected 0", allocationCount)
	}
}

func TestReloadWaitsForCallsInProgress(t *testing.T) {
	scorer := openScorer(t, getExportPath(t, ""))
	var workspaces []*workspace
	previous := scorer.current.Load()
	for count := 3 * len(*scorer.workspaces.all.Load()); count > 0; count-- { // makes the pool grow
		w, _ := scorer.acquireWorkspace()
		workspaces = append(workspaces, w)
	}
	previousContent, reloaded := *previous, make(chan error, 1)
	go func() { reloaded <- scorer.Reload() }()
	for scorer.current.Load() == previous && len(reloaded) == 0 {
		runtime.Gosched()
	}
	for _, w := range workspaces {
		_, err := scorer.Bid(&Request{Value: 2})
		requireNoError(t, err)
		if *previous != previousContent {
			t.Fatal("the previous model was closed while in use")
		}
		scorer.workspaces.release(w)
	}
	requireNoError(t, <-reloaded)
	if *previous == previousContent {
		t.Fatal("the previous model was not closed")
	}
}

// Set BIDSHADE_TEST_SECOND_SNAPSHOT to alternate between two models, which must have different versions.
func TestBidsDuringReloadsAndClose(t *testing.T) {
	path, content := copySnapshot(t)
	contents := [][]byte{content, content}
	if secondPath := os.Getenv("BIDSHADE_TEST_SECOND_SNAPSHOT"); secondPath != "" {
		contents[1] = readFile(t, secondPath)
	}
	request := Request{Value: 2.4, Placement: "top", Features: []Feature{Text("size", "東京")}, Seed: 1}
	var expected [2]Result
	for index := range contents {
		requireNoError(t, os.WriteFile(path, contents[index], 0o600))
		expected[index], _ = openScorer(t, path).Bid(&request)
	}

	scorer := openScorer(t, path)
	var bidders sync.WaitGroup
	defer bidders.Wait()
	defer scorer.Close()
	for index := 0; index < 4; index++ {
		bidders.Add(1)
		go func() {
			defer bidders.Done()
			requests, results := make([]Request, 2*chunkSize), make([]Result, 2*chunkSize)
			for index := range requests {
				requests[index] = request
			}
			for ; ; runtime.Gosched() {
				result, _ := scorer.Bid(&request)
				if scorer.BidBatch(requests, results) == ErrClosed {
					return
				}
				first, last := results[0], results[len(results)-1]
				if (result != expected[0] && result != expected[1]) || (first != expected[0] && first != expected[1]) || last != first {
					t.Errorf("got %+v and a batch from %+v to %+v, expected one of %+v", result, first, last, expected)
					return
				}
			}
		}()
	}
	corrupt := append([]byte(nil), content...)
	corrupt[len(corrupt)-1] ^= 1
	invalidFiles := map[Status][]byte{
		ErrTruncatedSnapshot: content[:len(content)-8],
		ErrNotASnapshot:      bytes.Repeat([]byte("garbage"), 1000),
		ErrCorruptSnapshot:   corrupt,
	}
	for round := 0; round < 20; round++ {
		requireNoError(t, os.WriteFile(path, contents[round%2], 0o600))
		requireNoError(t, scorer.Reload())
		for status, invalidContent := range invalidFiles {
			requireNoError(t, os.WriteFile(path, invalidContent, 0o600))
			requireError(t, scorer.Reload(), status)
			if result, _ := scorer.Bid(&request); result != expected[round%2] {
				t.Fatalf("after %v: got %+v, expected %+v", status, result, expected[round%2])
			}
		}
	}
}

func TestWatchReportsErrorsAndRecovers(t *testing.T) {
	path, content := copySnapshot(t)
	scorer := openScorer(t, filepath.Dir(path))
	first, loadErrors, stopped := scorer.current.Load(), make(chan error, 100), make(chan error)
	go func() {
		stopped <- scorer.Watch(context.Background(), time.Millisecond, func(err error) { loadErrors <- err })
	}()
	requireNoError(t, os.Truncate(path, int64(len(content)-8)))
	requireError(t, <-loadErrors, ErrTruncatedSnapshot)
	if scorer.current.Load() != first {
		t.Fatal("the model changed after a failed reload")
	}
	requireNoError(t, os.WriteFile(path+".new", content, 0o600))
	requireNoError(t, os.Rename(path+".new", path))
	for scorer.current.Load() == first {
		time.Sleep(time.Millisecond)
	}
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	requireError(t, scorer.Watch(ctx, time.Hour, nil), context.Canceled)
	requireError(t, scorer.Watch(ctx, 0, nil), ErrInvalidArgument)
	requireNoError(t, scorer.Close())
	requireError(t, <-stopped, ErrClosed)
}

func TestMethodsFailAfterClose(t *testing.T) {
	scorer := openScorer(t, getExportPath(t, ""))
	requireNoError(t, scorer.Close())
	_, bidError := scorer.Bid(&Request{})
	_, probabilityError := scorer.PredictWinProbability(&Request{}, 1)
	_, versionError := scorer.ModelVersion()
	for _, err := range []error{bidError, probabilityError, versionError, scorer.BidBatch(nil, nil), scorer.Reload(), scorer.Close()} {
		requireError(t, err, ErrClosed)
	}
}

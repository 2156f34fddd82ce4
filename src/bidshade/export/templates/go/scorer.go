// Package bidshade prices first-price auctions in process, from a snapshot that `bidshade export` wrote.
//
//	scorer, err := bidshade.Open("models")
//	...
//	result, err := scorer.Bid(&bidshade.Request{Value: 2.40, Placement: "top", MaxBid: bidshade.Some(2)})
//
// To use the package, add these lines to your go.mod, with the path of this directory:
//
//	require bidshade v0.0.0
//	replace bidshade => ./models/go
//
// It needs cgo, and bidshade.h and libbidshade.so in its parent directory. At run time, the library is found beside
// the executable, or else where it was at build time.
package bidshade

/*
#cgo CFLAGS: -I${SRCDIR}/..
#cgo LDFLAGS: -L${SRCDIR}/.. -lbidshade -Wl,-rpath,$ORIGIN -Wl,-rpath,${SRCDIR}/..
#include <stdlib.h>
#include "bidshade.h"
*/
import "C"

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"
)

// Scorer bids from a snapshot. Create one with Open. All methods are safe for concurrent use. Scoring takes no lock,
// does not allocate, and never waits for a reload.
type Scorer struct {
	current    atomic.Pointer[C.bidshade_model] // nil after Close
	workspaces workspacePool
	path       string
	closed     chan struct{}

	reloadMutex sync.Mutex  // serializes Reload and Close, and guards loadedFile
	loadedFile  os.FileInfo // the snapshot file just before it was last loaded
}

// Open loads and verifies a snapshot file, or the model.snapshot of a directory. The error is a *LoadError.
func Open(path string) (*Scorer, error) {
	if path == "" || strings.ContainsRune(path, 0) {
		return nil, &LoadError{path, ErrIO, syscall.EINVAL}
	}
	absolutePath, err := filepath.Abs(path)
	if err != nil {
		return nil, &LoadError{path, ErrIO, err}
	}
	s := &Scorer{path: absolutePath, closed: make(chan struct{}), loadedFile: statSnapshot(absolutePath)}
	model, err := openModel(absolutePath)
	if err != nil {
		return nil, err
	}
	s.workspaces.all.Store(addWorkspaces(nil, 4*runtime.GOMAXPROCS(0)))
	s.current.Store(model)
	return s, nil
}

// Bid returns the price for one auction. A Price of 0 means no bid. The error is a Status or ErrClosed.
func (s *Scorer) Bid(request *Request) (Result, error) {
	w, model := s.acquireWorkspace()
	if w == nil {
		return Result{Err: ErrClosed}, ErrClosed
	}
	defer s.workspaces.release(w)
	encoded := w.encodeRequests(unsafe.Slice(request, 1))
	C.bidshade_bid(model, &w.memory.workspace, encoded, &w.memory.results[0])
	result := decodeResult(&w.memory.results[0])
	return result, result.Err
}

// BidBatch stores the result of requests[i] in results[i], using one snapshot for all of them. An invalid request
// does not stop the others: its Result has Err, and the first such error is returned. If results is shorter than
// requests, BidBatch only returns an error that wraps ErrInvalidArgument.
func (s *Scorer) BidBatch(requests []Request, results []Result) error {
	if len(results) < len(requests) {
		return fmt.Errorf("len(results) is %d, but len(requests) is %d: %w", len(results), len(requests), ErrInvalidArgument)
	}
	w, model := s.acquireWorkspace()
	if w == nil {
		for index := range requests {
			results[index] = Result{Err: ErrClosed}
		}
		return ErrClosed
	}
	defer s.workspaces.release(w)
	var firstError error
	for start := 0; start < len(requests); start += chunkSize {
		chunk, memory := requests[start:], w.memory
		if len(chunk) > chunkSize {
			chunk = chunk[:chunkSize]
		}
		encoded := w.encodeRequests(chunk)
		status := C.bidshade_bid_batch(model, &memory.workspace, encoded, C.size_t(len(chunk)), &memory.results[0])
		if firstError == nil {
			firstError = convertStatus(status)
		}
		for index := range chunk {
			results[start+index] = decodeResult(&memory.results[index])
		}
	}
	return firstError
}

// PredictWinProbability returns the probability that a CPM price wins the auction and is served.
func (s *Scorer) PredictWinProbability(request *Request, price float64) (float64, error) {
	w, model := s.acquireWorkspace()
	if w == nil {
		return 0, ErrClosed
	}
	defer s.workspaces.release(w)
	encoded, memory := w.encodeRequests(unsafe.Slice(request, 1)), w.memory
	status := C.bidshade_predict_win_probability(model, &memory.workspace, encoded, C.double(price), &memory.probability)
	return float64(memory.probability), convertStatus(status)
}

// ModelVersion returns the version of the current snapshot. To log the version of a bid, use Result.ModelVersion.
func (s *Scorer) ModelVersion() (uint64, error) {
	w, model := s.acquireWorkspace()
	if w == nil {
		return 0, ErrClosed
	}
	defer s.workspaces.release(w)
	return uint64(C.bidshade_get_model_version(model)), nil
}

// Reload loads the path given to Open again and switches to it. Calls in progress finish on the previous snapshot,
// which is then unmapped. After a *LoadError, the previous snapshot stays in use.
func (s *Scorer) Reload() error { return s.reloadSnapshot(false) }

// Watch polls the snapshot file every interval, and reloads it when its identity, size or modification time has
// changed. A failed reload is retried at each poll, and passed to onError, which may be nil, once for each state of
// the file. Watch blocks, so run it in a goroutine. It returns ctx.Err() or ErrClosed, whichever applies first.
func (s *Scorer) Watch(ctx context.Context, interval time.Duration, onError func(error)) error {
	if interval <= 0 {
		return fmt.Errorf("interval must be positive, got %v: %w", interval, ErrInvalidArgument)
	}
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	var previousFile os.FileInfo
	var previousError error
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-s.closed:
			return ErrClosed
		case <-ticker.C:
		}
		file := statSnapshot(s.path)
		err := s.reloadSnapshot(true)
		isReported := previousError != nil && isSameFileState(file, previousFile)
		if err != nil && err != ErrClosed && !isReported && onError != nil {
			onError(err)
		}
		previousFile, previousError = file, err
	}
}

// Close waits for the calls in progress, and releases the snapshot and all native memory. Later calls, including
// Close, return ErrClosed.
func (s *Scorer) Close() error {
	s.reloadMutex.Lock()
	defer s.reloadMutex.Unlock()
	if s.current.Load() == nil {
		return ErrClosed
	}
	s.replaceModel(nil)
	close(s.closed)
	for _, w := range *s.workspaces.all.Load() {
		w.freeMemory()
	}
	return nil
}

// acquireWorkspace returns a workspace and a model that stays mapped until the workspace is released, or nil after
// Close.
func (s *Scorer) acquireWorkspace() (*workspace, *C.bidshade_model) {
	for {
		model := s.current.Load()
		if model == nil {
			return nil, nil
		}
		w := s.workspaces.claim(model)
		// If the model is still current after the claim, replaceModel will see the claim and wait for it.
		if s.current.Load() == model {
			if w.memory == nil {
				w.allocateMemory()
			}
			return w, model
		}
		s.workspaces.release(w)
	}
}

func (s *Scorer) reloadSnapshot(onlyIfChanged bool) error {
	s.reloadMutex.Lock()
	defer s.reloadMutex.Unlock()
	if s.current.Load() == nil {
		return ErrClosed
	}
	file := statSnapshot(s.path) // before loading, so that a concurrent write is detected by the next poll
	if onlyIfChanged && file != nil && isSameFileState(file, s.loadedFile) {
		return nil
	}
	model, err := openModel(s.path)
	if err != nil {
		return err
	}
	s.loadedFile = file
	s.replaceModel(model)
	return nil
}

func (s *Scorer) replaceModel(model *C.bidshade_model) {
	previous := s.current.Swap(model)
	s.workspaces.waitUntilUnused(previous)
	C.bidshade_close(previous)
}

func openModel(path string) (*C.bidshade_model, error) {
	cPath := C.CString(path)
	defer C.free(unsafe.Pointer(cPath))
	model := new(C.bidshade_model)
	switch status, errno := C.bidshade_open(model, cPath); status {
	case C.BIDSHADE_OK:
		return model, nil
	case C.BIDSHADE_IO_ERROR:
		return nil, &LoadError{path, ErrIO, errno}
	default:
		return nil, &LoadError{path, Status(status), nil}
	}
}

// statSnapshot returns the state of the file that bidshade_open reads for path, or nil if it is inaccessible.
func statSnapshot(path string) os.FileInfo {
	file, err := os.Stat(path)
	if err == nil && file.IsDir() {
		file, _ = os.Stat(filepath.Join(path, "model.snapshot"))
	}
	return file
}

func isSameFileState(a, b os.FileInfo) bool {
	if a == nil || b == nil {
		return a == b
	}
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

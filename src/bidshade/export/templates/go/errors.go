package bidshade

// #include "bidshade.h"
import "C"

import (
	"errors"
	"fmt"
)

// ErrClosed is returned by the methods of a Scorer after Close.
var ErrClosed = errors.New("bidshade: the scorer is closed")

// Status is an error code of the native library. Test for one with errors.Is, or extract it with errors.As.
type Status int32

// The error codes. See bidshade_status in bidshade.h.
const (
	ErrInvalidArgument    Status = C.BIDSHADE_INVALID_ARGUMENT
	ErrIO                 Status = C.BIDSHADE_IO_ERROR
	ErrNotASnapshot       Status = C.BIDSHADE_NOT_A_SNAPSHOT
	ErrUnsupportedVersion Status = C.BIDSHADE_UNSUPPORTED_VERSION
	ErrTruncatedSnapshot  Status = C.BIDSHADE_TRUNCATED_SNAPSHOT
	ErrCorruptSnapshot    Status = C.BIDSHADE_CORRUPT_SNAPSHOT
	ErrUnknownPolicy      Status = C.BIDSHADE_UNKNOWN_POLICY
	ErrInvalidValue       Status = C.BIDSHADE_INVALID_VALUE
	ErrInvalidFloor       Status = C.BIDSHADE_INVALID_FLOOR
	ErrInvalidCurrentBid  Status = C.BIDSHADE_INVALID_CURRENT_BID
	ErrInvalidTimestamp   Status = C.BIDSHADE_INVALID_TIMESTAMP
	ErrInvalidPace        Status = C.BIDSHADE_INVALID_PACE
	ErrInvalidLimits      Status = C.BIDSHADE_INVALID_LIMITS
	ErrInvalidWinRate     Status = C.BIDSHADE_INVALID_WIN_RATE
	ErrInvalidGoal        Status = C.BIDSHADE_INVALID_GOAL
	ErrInvalidAuction     Status = C.BIDSHADE_INVALID_AUCTION
	ErrInvalidPlacement   Status = C.BIDSHADE_INVALID_PLACEMENT
	ErrInvalidCampaign    Status = C.BIDSHADE_INVALID_CAMPAIGN
	ErrInvalidFeatures    Status = C.BIDSHADE_INVALID_FEATURES
	ErrInvalidPrice       Status = C.BIDSHADE_INVALID_PRICE
	ErrNoWinCurve         Status = C.BIDSHADE_NO_WIN_CURVE
	ErrInternal           Status = C.BIDSHADE_INTERNAL_ERROR
)

// Error returns the library's message for the status.
func (s Status) Error() string {
	return "bidshade: " + C.GoString(C.bidshade_get_status_message(C.int(s)))
}

func convertStatus(status C.int) error {
	if status == C.BIDSHADE_OK {
		return nil
	}
	return Status(status)
}

// LoadError reports a snapshot that cannot be loaded. errors.Is matches both its Status and its Cause, for example
// ErrIO and fs.ErrNotExist.
type LoadError struct {
	Path   string
	Status Status
	Cause  error // the operating system's error for ErrIO, and otherwise nil
}

func (e *LoadError) Error() string {
	if e.Cause != nil {
		return fmt.Sprintf("%v: %s: %v", e.Status, e.Path, e.Cause)
	}
	return fmt.Sprintf("%v: %s", e.Status, e.Path)
}

// Unwrap returns Status.
func (e *LoadError) Unwrap() error { return e.Status }

// Is reports whether Cause matches target.
func (e *LoadError) Is(target error) bool { return errors.Is(e.Cause, target) }

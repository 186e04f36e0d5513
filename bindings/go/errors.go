// The package's errors, and how they are made from the C library's status codes.

package anyccl

// #include <anyccl.h>
import "C"

import (
	"fmt"
	"runtime"
)

// ErrorKind says what went wrong. Test for one with errors.Is.
//
// After any kind but ErrInvalidArgument and ErrUnsupported, the communicator's later calls fail too, except Shrink.
type ErrorKind int

const (
	// ErrInvalidArgument means that a length, rank, layout, type or setting is wrong. Nothing was sent.
	ErrInvalidArgument ErrorKind = C.ANYCCL_ERR_INVALID_ARGUMENT
	// ErrUnsupported means that the request is valid, but this backend cannot carry it out. Nothing was sent.
	ErrUnsupported ErrorKind = C.ANYCCL_ERR_UNSUPPORTED
	// ErrUnavailable means that a library, a device, a port or a permission is missing here.
	ErrUnavailable ErrorKind = C.ANYCCL_ERR_UNAVAILABLE
	// ErrMismatch means that ranks disagree on a call or on a setting.
	ErrMismatch ErrorKind = C.ANYCCL_ERR_MISMATCH
	// ErrTimeout means that the deadline passed.
	ErrTimeout ErrorKind = C.ANYCCL_ERR_TIMEOUT
	// ErrPeerLost means that a rank died, left while it was needed, or can no longer be reached.
	ErrPeerLost ErrorKind = C.ANYCCL_ERR_PEER_LOST
	// ErrAborted means that a rank called Abort.
	ErrAborted ErrorKind = C.ANYCCL_ERR_ABORTED
	// ErrBackend means that the operating system, a vendor's library or anyccl itself failed.
	ErrBackend ErrorKind = C.ANYCCL_ERR_BACKEND
)

func (kind ErrorKind) Error() string {
	names := map[ErrorKind]string{
		ErrInvalidArgument: "invalid argument", ErrUnsupported: "unsupported", ErrUnavailable: "unavailable",
		ErrMismatch: "mismatch", ErrTimeout: "timeout", ErrPeerLost: "peer lost", ErrAborted: "aborted",
		ErrBackend: "backend",
	}
	if name, isKnown := names[kind]; isKnown {
		return name
	}
	return fmt.Sprintf("status %d", int(kind))
}

// NoRank is returned in place of a rank where there is none to report.
const NoRank = C.ANYCCL_NO_RANK

// Error is the type of every error from this package.
type Error struct {
	Kind ErrorKind
	// Peer is the rank at fault, in the communicator whose call failed, or NoRank.
	Peer int
	// JobPeer is the rank at fault as it was numbered when the job formed, or NoRank.
	JobPeer int
	Message string
}

func (e *Error) Error() string { return "anyccl: " + e.Message }

// Unwrap returns the kind.
func (e *Error) Unwrap() error { return e.Kind }

func invalid(message string) error { return &Error{ErrInvalidArgument, NoRank, NoRank, message} }

// callC calls the C library and turns its status into an error. C keeps the details of a failure for each thread, so
// the goroutine stays on one thread until it has read them.
func callC(call func(*arena) C.anyccl_status) error {
	var arguments arena
	defer arguments.release()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	status := call(&arguments)
	if status == C.ANYCCL_OK {
		return nil
	}
	peer, jobPeer := int(C.anyccl_error_peer()), int(C.anyccl_error_job_peer())
	return &Error{ErrorKind(status), peer, jobPeer, C.GoString(C.anyccl_error_message())}
}

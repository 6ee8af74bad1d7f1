package errs

import "fmt"

// Status is a cuDNN status code. It is an error, so that errors.Is can match it.
type Status int

// The statuses of cuDNN 9. Each multiple of 1000 is also the category of those after it.
const (
	StatusSuccess Status = 0

	StatusNotInitialized               Status = 1001
	StatusSublibraryVersionMismatch    Status = 1002
	StatusSerializationVersionMismatch Status = 1003
	StatusDeprecated                   Status = 1004
	StatusLicenseError                 Status = 1005
	StatusRuntimeInProgress            Status = 1006
	StatusRuntimeFPOverflow            Status = 1007
	StatusSublibraryLoadingFailed      Status = 1008

	StatusBadParam                  Status = 2000
	StatusInvalidValue              Status = 2001
	StatusBadParamNullPointer       Status = 2002
	StatusBadParamMisalignedPointer Status = 2003
	StatusBadParamNotFinalized      Status = 2004
	StatusBadParamOutOfBound        Status = 2005
	StatusBadParamSizeInsufficient  Status = 2006
	StatusBadParamStreamMismatch    Status = 2007
	StatusBadParamShapeMismatch     Status = 2008
	StatusBadParamDuplicatedEntries Status = 2009
	StatusBadParamAttributeType     Status = 2010
	StatusBadParamCUDAGraphMismatch Status = 2011
	StatusBadParamDescriptorType    Status = 2012

	StatusNotSupported                           Status = 3000
	StatusNotSupportedGraphPattern               Status = 3001
	StatusNotSupportedShape                      Status = 3002
	StatusNotSupportedDataType                   Status = 3003
	StatusNotSupportedLayout                     Status = 3004
	StatusNotSupportedIncompatibleCUDADriver     Status = 3005
	StatusNotSupportedIncompatibleCUDART         Status = 3006
	StatusNotSupportedArchMismatch               Status = 3007
	StatusNotSupportedRuntimePrerequisiteMissing Status = 3008
	StatusNotSupportedSublibraryUnavailable      Status = 3009
	StatusNotSupportedSharedMemoryInsufficient   Status = 3010
	StatusNotSupportedPadding                    Status = 3011
	StatusNotSupportedBadLaunchParam             Status = 3012
	StatusNotSupportedCUDAGraphNativeAPI         Status = 3013
	StatusNotSupportedInvalidDynamicShape        Status = 3014

	StatusInternalError                       Status = 4000
	StatusInternalErrorCompilationFailed      Status = 4001
	StatusInternalErrorUnexpectedValue        Status = 4002
	StatusInternalErrorHostAllocationFailed   Status = 4003
	StatusInternalErrorDeviceAllocationFailed Status = 4004
	StatusInternalErrorBadLaunchParam         Status = 4005
	StatusInternalErrorTextureCreationFailed  Status = 4006

	StatusExecutionFailed           Status = 5000
	StatusExecutionFailedCUDADriver Status = 5001
	StatusExecutionFailedCUBLAS     Status = 5002
	StatusExecutionFailedCUDART     Status = 5003
	StatusExecutionFailedCURAND     Status = 5004
)

// The names that these statuses had before cuDNN 9.
const (
	StatusAllocFailed                = StatusInternalErrorHostAllocationFailed
	StatusArchMismatch               = StatusNotSupportedArchMismatch
	StatusMappingError               = StatusInternalErrorTextureCreationFailed
	StatusRuntimePrerequisiteMissing = StatusNotSupportedRuntimePrerequisiteMissing
	StatusVersionMismatch            = StatusSublibraryVersionMismatch
)

var statusNames = map[Status]string{
	StatusSuccess:                                "SUCCESS",
	StatusNotInitialized:                         "NOT_INITIALIZED",
	StatusSublibraryVersionMismatch:              "SUBLIBRARY_VERSION_MISMATCH",
	StatusSerializationVersionMismatch:           "SERIALIZATION_VERSION_MISMATCH",
	StatusDeprecated:                             "DEPRECATED",
	StatusLicenseError:                           "LICENSE_ERROR",
	StatusRuntimeInProgress:                      "RUNTIME_IN_PROGRESS",
	StatusRuntimeFPOverflow:                      "RUNTIME_FP_OVERFLOW",
	StatusSublibraryLoadingFailed:                "SUBLIBRARY_LOADING_FAILED",
	StatusBadParam:                               "BAD_PARAM",
	StatusInvalidValue:                           "INVALID_VALUE",
	StatusBadParamNullPointer:                    "BAD_PARAM_NULL_POINTER",
	StatusBadParamMisalignedPointer:              "BAD_PARAM_MISALIGNED_POINTER",
	StatusBadParamNotFinalized:                   "BAD_PARAM_NOT_FINALIZED",
	StatusBadParamOutOfBound:                     "BAD_PARAM_OUT_OF_BOUND",
	StatusBadParamSizeInsufficient:               "BAD_PARAM_SIZE_INSUFFICIENT",
	StatusBadParamStreamMismatch:                 "BAD_PARAM_STREAM_MISMATCH",
	StatusBadParamShapeMismatch:                  "BAD_PARAM_SHAPE_MISMATCH",
	StatusBadParamDuplicatedEntries:              "BAD_PARAM_DUPLICATED_ENTRIES",
	StatusBadParamAttributeType:                  "BAD_PARAM_ATTRIBUTE_TYPE",
	StatusBadParamCUDAGraphMismatch:              "BAD_PARAM_CUDA_GRAPH_MISMATCH",
	StatusBadParamDescriptorType:                 "BAD_PARAM_DESCRIPTOR_TYPE",
	StatusNotSupported:                           "NOT_SUPPORTED",
	StatusNotSupportedGraphPattern:               "NOT_SUPPORTED_GRAPH_PATTERN",
	StatusNotSupportedShape:                      "NOT_SUPPORTED_SHAPE",
	StatusNotSupportedDataType:                   "NOT_SUPPORTED_DATA_TYPE",
	StatusNotSupportedLayout:                     "NOT_SUPPORTED_LAYOUT",
	StatusNotSupportedIncompatibleCUDADriver:     "NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER",
	StatusNotSupportedIncompatibleCUDART:         "NOT_SUPPORTED_INCOMPATIBLE_CUDART",
	StatusNotSupportedArchMismatch:               "NOT_SUPPORTED_ARCH_MISMATCH",
	StatusNotSupportedRuntimePrerequisiteMissing: "NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING",
	StatusNotSupportedSublibraryUnavailable:      "NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE",
	StatusNotSupportedSharedMemoryInsufficient:   "NOT_SUPPORTED_SHARED_MEMORY_INSUFFICIENT",
	StatusNotSupportedPadding:                    "NOT_SUPPORTED_PADDING",
	StatusNotSupportedBadLaunchParam:             "NOT_SUPPORTED_BAD_LAUNCH_PARAM",
	StatusNotSupportedCUDAGraphNativeAPI:         "NOT_SUPPORTED_CUDA_GRAPH_NATIVE_API",
	StatusNotSupportedInvalidDynamicShape:        "NOT_SUPPORTED_INVALID_DYNAMIC_SHAPE",
	StatusInternalError:                          "INTERNAL_ERROR",
	StatusInternalErrorCompilationFailed:         "INTERNAL_ERROR_COMPILATION_FAILED",
	StatusInternalErrorUnexpectedValue:           "INTERNAL_ERROR_UNEXPECTED_VALUE",
	StatusInternalErrorHostAllocationFailed:      "INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
	StatusInternalErrorDeviceAllocationFailed:    "INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
	StatusInternalErrorBadLaunchParam:            "INTERNAL_ERROR_BAD_LAUNCH_PARAM",
	StatusInternalErrorTextureCreationFailed:     "INTERNAL_ERROR_TEXTURE_CREATION_FAILED",
	StatusExecutionFailed:                        "EXECUTION_FAILED",
	StatusExecutionFailedCUDADriver:              "EXECUTION_FAILED_CUDA_DRIVER",
	StatusExecutionFailedCUBLAS:                  "EXECUTION_FAILED_CUBLAS",
	StatusExecutionFailedCUDART:                  "EXECUTION_FAILED_CUDART",
	StatusExecutionFailedCURAND:                  "EXECUTION_FAILED_CURAND",
}

var formerNames = map[Status]string{
	StatusAllocFailed:                "ALLOC_FAILED",
	StatusArchMismatch:               "ARCH_MISMATCH",
	StatusMappingError:               "MAPPING_ERROR",
	StatusRuntimePrerequisiteMissing: "RUNTIME_PREREQUISITE_MISSING",
	StatusVersionMismatch:            "VERSION_MISMATCH",
}

// Category returns the general status that s refines.
func (s Status) Category() Status { return s / 1000 * 1000 }

// Error returns the status's name in cuDNN's headers, and the name that it used to have.
func (s Status) Error() string {
	const prefix = "CUDNN_STATUS_"
	if former, ok := formerNames[s]; ok {
		return prefix + statusNames[s] + " (formerly " + prefix + former + ")"
	}
	if name, ok := statusNames[s]; ok {
		return prefix + name
	}
	if name, ok := statusNames[s.Category()]; ok && s.Category() != StatusSuccess {
		return fmt.Sprintf("%s%s (status %d)", prefix, name, int(s))
	}
	return fmt.Sprintf("cuDNN status %d", int(s))
}

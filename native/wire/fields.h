// This file names the field numbers of the messages in proto/hotrows/v1/hotrows.proto that the
// engine reads or writes itself. Each name is the name of a message followed by that of its field.
#pragma once

namespace hotrows::field {

// The proto reserves field 15 of a Tensor, which the engine fills to align the tensor's data.
inline constexpr int kTensorDtype = 1, kTensorShape = 2, kTensorData = 3, kTensorInts = 4,
                     kTensorFloats = 5, kTensorStrings = 6, kTensorScalar = 7, kTensorPadding = 15;
inline constexpr int kBagsLengths = 1, kBagsOffsets = 2, kBagsMode = 3, kBagsWeights = 4,
                     kBagsPaddingId = 5, kBagsPaddingKey = 6;
// All kinds of op share their field numbers. The values are the `rows` of a Put and the `gradients`
// of an Update. In Features and UpdateFeatures, the table and the stamp are repeated fields.
inline constexpr int kOpTable = 1, kOpIds = 2, kOpMissing = 3, kOpDtype = 4, kOpBags = 5,
                     kOpValues = 6, kOpLr = 7, kOpStamp = 8, kOpPaddingId = 9, kOpPaddingKey = 10;
inline constexpr int kReadOpLookup = 1, kReadOpPool = 2;
inline constexpr int kWriteOpPut = 1, kWriteOpUpdate = 2, kWriteOpDelete = 3;
// ReadOp has its Features in the same field as WriteOp has its UpdateFeatures.
inline constexpr int kOpFeatures = 5;
// ReadRequest, WriteRequest and Stack all have their ops in the same field.
inline constexpr int kOps = 1;
inline constexpr int kWriteRequestId = 2, kWriteRequestRetry = 3, kWriteRequestDigest = 4;
inline constexpr int kRetryEpoch = 1, kRetryAge = 2, kRetryVersion = 3;
// StreamRequest and StreamReply share their field numbers.
inline constexpr int kStreamId = 1, kStreamRead = 3, kStreamWrite = 4, kStreamRunModel = 5;
inline constexpr int kStreamRequestTimeout = 2;
// An Input also has the fields of a ReadOp.
inline constexpr int kInputArray = 3, kInputStack = 4;
inline constexpr int kComputeRequestOp = 1, kComputeRequestInputs = 2;
inline constexpr int kOperatorName = 1;
inline constexpr int kRunModelRequestModel = 1, kRunModelRequestInputs = 2;
inline constexpr int kMapEntryKey = 1, kMapEntryValue = 2;
inline constexpr int kSearchRequestTable = 1, kSearchRequestQueries = 2, kSearchRequestK = 3,
                     kSearchRequestMetric = 4, kSearchRequestExclude = 5,
                     kSearchRequestExcludeLengths = 6, kSearchRequestStamp = 7;

// ReadReply, WriteReply, ComputeReply and SearchReply all have their version in the same field.
inline constexpr int kReplyVersion = 1;
inline constexpr int kReadReplyResults = 2, kComputeReplyOutputs = 2;
inline constexpr int kReadResultRows = 1, kReadResultFound = 2;
inline constexpr int kSearchReplyKeys = 2, kSearchReplyScores = 3, kSearchReplyCounts = 4;
inline constexpr int kErrorName = 1, kErrorMessage = 2, kErrorReason = 4, kErrorTable = 5,
                     kErrorOp = 6, kErrorPosition = 7, kErrorCount = 8, kErrorVersion = 9,
                     kErrorAdvice = 10;

}  // namespace hotrows::field

#ifndef KILN_OPS
#define KILN_OPS

include "types.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Kiln_Op<string word, list<Trait> traits = []> : Op<Kiln_Dialect, word, traits>;

class Reads<Type type> : Arg<type, "", [MemRead]>;
class Writes<Type type> : Arg<type, "", [MemWrite]>;
class Updates<Type type> : Arg<type, "", [MemRead, MemWrite]>;

//===--- The host program ---===//

def ProgramOp : Kiln_Op<"program", [IsolatedFromAbove, SingleBlock, NoTerminator]> {
  let summary = "One variant of a kernel: integer arithmetic on the arguments, and launches";
  let arguments = (ins StrAttr:$name, StrAttr:$target);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$name `for` $target attr-dict-with-keyword $region";
}

def ArgumentOp : Kiln_Op<"argument", [Pure]> {
  let summary = "A fact about one argument of the call, known to be a multiple of `multiple`";
  let arguments = (ins FieldAttr:$field, I32Attr:$index, DefaultValuedAttr<I32Attr, "0">:$axis,
                       DefaultValuedAttr<I64Attr, "1">:$multiple);
  let results = (outs Number:$result);
  let assemblyFormat = "$field $index attr-dict `:` type($result)";
}

def QueryOp : Kiln_Op<"query", [Pure]> {
  let summary = "A fact about the device, or about how launch `index` fits on it";
  let arguments = (ins QueryAttr:$query, I32Attr:$index);
  let results = (outs Integer:$result);
  let assemblyFormat = "$query $index attr-dict `:` type($result)";
}

def FormulaOp : Kiln_Op<"formula", [Pure]> {
  let summary = "Much 64-bit arithmetic for the host, in one operation that is quick to trace";
  let description = [{
    `steps` lists a launch plan's expressions: each is its operator, and then a constant's value or
    the numbers of its operands. The inputs have the first numbers, and the last step is the result.
  }];
  let arguments = (ins Variadic<Integer>:$inputs, DenseI64ArrayAttr:$steps);
  let results = (outs I64:$result);
  let assemblyFormat = "`(` $inputs `:` type($inputs) `)` $steps attr-dict";
}

def GuardOp : Kiln_Op<"guard"> {
  let summary = "This variant serves only the calls for which the condition holds";
  let arguments = (ins I1:$condition);
  let assemblyFormat = "$condition attr-dict";
}

def RequireOp : Kiln_Op<"require"> {
  let summary = "Refuses the calls for which the condition fails";
  let arguments = (ins I1:$condition, StrAttr:$message);
  let assemblyFormat = "$condition $message attr-dict";
}

def OutputOp : Kiln_Op<"output"> {
  let summary = "Declares the next output";
  let arguments = (ins StrAttr:$dtype, Variadic<Integer>:$shape);
  let assemblyFormat = "$dtype `[` $shape `]` attr-dict (`:` type($shape)^)?";
}

def WorkspaceOp : Kiln_Op<"workspace"> {
  let summary = "The address of scratch memory that lasts for the call";
  let arguments = (ins I64:$bytes, UnitAttr:$zeroed);
  let results = (outs I64:$address);
  let assemblyFormat = "$bytes attr-dict";
}

def WorkOp : Kiln_Op<"work"> {
  let summary = "The call's declared arithmetic and traffic";
  let arguments = (ins Integer:$flops, Integer:$bytes);
  let assemblyFormat = "$flops `,` $bytes attr-dict `:` type($flops) `,` type($bytes)";
}

def LaunchOp : Kiln_Op<"launch", [SingleBlock, NoTerminator]> {
  let summary = "Runs its body, which may use the host's values, in each block of a grid";
  let description = [{
    `warps` is 0 until chosen. `stages` is the depth of the pipelines that the compiler may make.
    `shared_bytes` is set when shared memory is allocated.
  }];
  let arguments = (ins Variadic<Integer>:$grid, DefaultValuedAttr<I32Attr, "0">:$warps,
                       DefaultValuedAttr<I32Attr, "1">:$cluster,
                       DefaultValuedAttr<I32Attr, "0">:$occupancy,
                       DefaultValuedAttr<I32Attr, "0">:$stages,
                       DefaultValuedAttr<I32Attr, "0">:$shared_bytes, UnitAttr:$cooperative,
                       UnitAttr:$dependent, UnitAttr:$beside_previous);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "`[` $grid `:` type($grid) `]` attr-dict-with-keyword $region";
  let hasVerifier = 1;
}

def TensorMapOp : Kiln_Op<"tensor_map", [Pure, AttrSizedOperandSegments]> {
  let summary = "A TMA descriptor, as its address in a kernel. Dimension 0 is innermost";
  let description = [{ `sweeps` makes it an im2col map, as in a launch plan. }];
  let arguments = (ins I64:$address, Variadic<Integer>:$extents, Variadic<I64>:$byte_strides,
                       StrAttr:$dtype, DenseI32ArrayAttr:$box, I32Attr:$swizzle,
                       DefaultValuedAttr<DenseI32ArrayAttr, "{}">:$sweeps);
  let results = (outs I64:$result);
  let assemblyFormat = [{
    $dtype $address `[` $extents `:` type($extents) `]` `[` $byte_strides `]` attr-dict
  }];
}

def DispatchOp : Kiln_Op<"dispatch", [AttrSizedOperandSegments]> {
  let summary = "A launch whose body has become the function `entry`";
  let arguments = (ins StrAttr:$entry, Variadic<Integer>:$grid, Variadic<Number>:$operands_passed,
                       I32Attr:$threads, I32Attr:$cluster, I32Attr:$shared_bytes,
                       UnitAttr:$cooperative, UnitAttr:$dependent, UnitAttr:$beside_previous);
  let assemblyFormat = [{
    $entry `[` $grid `:` type($grid) `]` (`(` $operands_passed^ `:` type($operands_passed) `)`)?
    attr-dict
  }];
}

def WrapOp : Kiln_Op<"wrap", [Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "A host value as the device sees it. The host may hold an i32 in 64 bits";
  let arguments = (ins I32:$value);
  let results = (outs I32:$result);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

def AssumeOp : Kiln_Op<"assume", [Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "The same integer, promised to be a multiple of `multiple`, and maybe not negative";
  let arguments = (ins AnySignlessInteger:$value, I64Attr:$multiple, UnitAttr:$nonnegative);
  let results = (outs AnySignlessInteger:$result);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

//===--- Threads and roles ---===//

def IdOp : Kiln_Op<"id", [Pure]> {
  let summary = "An index; threads and warps count from the start of the block";
  let arguments = (ins IdAttr:$id, UnitAttr:$uniform);
  let results = (outs I32:$result);
  let assemblyFormat = "$id attr-dict";
}

def RoleOp : Kiln_Op<"role", [SingleBlock, NoTerminator, HasParent<"LaunchOp">]> {
  let summary = "Runs its body on `copies` groups of `warps` warps. Adjacent roles run side by side";
  let arguments = (ins StrAttr:$name, I32Attr:$first_warp, I32Attr:$warps,
                       DefaultValuedAttr<I32Attr, "1">:$copies,
                       DefaultValuedAttr<I32Attr, "0">:$registers);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$name attr-dict-with-keyword $region";
}

def YieldOp : Kiln_Op<"yield", [Pure, Terminator]> {
  let arguments = (ins Variadic<Number>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def PtxOp : Kiln_Op<"ptx"> {
  let summary = "Inline PTX that each thread runs. `$0`... name the results, then the operands";
  let arguments = (ins StrAttr:$text, Variadic<Number>:$inputs, UnitAttr:$uniform,
                       DefaultValuedAttr<PtxEffectAttr, "PtxEffect::thread">:$effect);
  let results = (outs Variadic<Number>:$outputs);
  let assemblyFormat = "$text $inputs attr-dict `:` functional-type($inputs, $outputs)";
}

def GridControlOp : Kiln_Op<"grid_control"> {
  let summary = "Lets the next launch start, or with `waits` waits for the end of the one before";
  let arguments = (ins UnitAttr:$waits);
  let assemblyFormat = "attr-dict";
}

def PrintOp : Kiln_Op<"print"> {
  let summary = "Prints a line, by C's format, for each element of its operands";
  let arguments = (ins StrAttr:$format, Variadic<TileOrNumber>:$values, UnitAttr:$per_thread);
  let assemblyFormat = "$format attr-dict (`(` $values^ `:` type($values) `)`)?";
}

def CheckOp : Kiln_Op<"check"> {
  let summary = "Stops the kernel if an element is false, with its i64 values for the message's {}";
  let arguments = (ins TileOrNumber:$condition, StrAttr:$message, Variadic<TileOrNumber>:$values);
  let assemblyFormat = [{
    $condition $message attr-dict `:` type($condition) (`(` $values^ `:` type($values) `)`)?
  }];
}

//===--- Tiles ---===//

// Each keeps the element type. One with no `rule` for its shapes has a verifier.
class UnaryTileOp<string word, list<Trait> rule = [], dag extra = (ins), Type from = Tile,
                  Type to = Tile>
    : Kiln_Op<word, [Pure, AllElementTypesMatch<["source", "result"]>] # rule> {
  let arguments = !con((ins from:$source), extra);
  let results = (outs to:$result);
  let assemblyFormat = "$source attr-dict `:` type($source) `to` type($result)";
  let hasVerifier = !empty(rule);
}
defvar SameShape = AllShapesMatch<["source", "result"]>;
defvar OneElement = AllMatch<[ElementCount<"source">.result, "1"], "the tile has one element">;

def SplatOp : UnaryTileOp<"splat", [], (ins), Number> {
  let summary = "A scalar in every element";
  let hasVerifier = 0;
}
def ItemOp : UnaryTileOp<"item", [OneElement], (ins), Tile, Number> {
  let summary = "A tile's only element";
}
def BroadcastOp : UnaryTileOp<"broadcast"> { let summary = "Stretches axes of extent 1"; }
def ReshapeOp : UnaryTileOp<"reshape", [AllElementCountsMatch<["source", "result"]>]> {
  let summary = "The same elements in row-major order";
}
def ConvertOp : UnaryTileOp<"convert", [SameShape]> {
  let summary = "The same tile, held by other threads";
}
def PermuteOp : UnaryTileOp<"permute", [], (ins DenseI32ArrayAttr:$order)> {
  let summary = "Axis i of the result is axis `order[i]` of the source";
}
def ExtractOp : UnaryTileOp<"extract", [], (ins I32Attr:$axis, I64Attr:$begin)> {
  let summary = "Part of one axis";
}
def ArrangeOp : UnaryTileOp<"arrange", [SameShape], (ins ThreadsAttr:$layout)> {
  let summary = "The same tile, in the author's layout";
}

def AnyNearbyOp : Kiln_Op<"any_nearby", [Pure]> {
  let summary = "The condition of a branch that changes only rows with a true element in `flags`";
  let description = [{ So each warp may skip the branch for itself, and it is never wrong to run it. }];
  let arguments = (ins StaticShapeTensorOf<[I1]>:$flags);
  let results = (outs I1:$result);
  let assemblyFormat = "$flags attr-dict `:` type($flags)";
}

def IotaOp : Kiln_Op<"iota", [Pure]> {
  let summary = "Each element's index on `axis`";
  let arguments = (ins I32Attr:$axis);
  let results = (outs StaticShapeTensorOf<[I32]>:$result);
  let assemblyFormat = "$axis attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def ConcatOp : Kiln_Op<"concat", [Pure]> {
  let summary = "Tiles end to end along `axis`";
  let arguments = (ins Variadic<Tile>:$sources, I32Attr:$axis);
  let results = (outs Tile:$result);
  let assemblyFormat = "$sources attr-dict `:` functional-type($sources, $result)";
  let hasVerifier = 1;
}

def MapOp : Kiln_Op<"map", [Pure, Elementwise]> {
  let summary = "A libdevice function, if `text` begins with __nv_, or else pure inline PTX";
  let description = [{ With `paired`, the PTX converts two elements, which share a register where they fit. }];
  let arguments = (ins StrAttr:$text, Variadic<TileOrNumber>:$inputs, UnitAttr:$paired);
  let results = (outs Variadic<TileOrNumber>:$outputs);
  let assemblyFormat = "$text $inputs attr-dict `:` functional-type($inputs, $outputs)";
}

def Tf32Op : Kiln_Op<"tf32", [Pure, Elementwise, AllTypesMatch<["source", "result"]>]> {
  let summary = "Rounds f32 to the ten bits of fraction that tf32 has";
  let arguments = (ins TileOrNumber:$source);
  let results = (outs TileOrNumber:$result);
  let assemblyFormat = "$source attr-dict `:` type($source)";
}

def FragmentOp : Kiln_Op<"fragment", [Pure]> {
  let summary = "This thread's elements, at the row-major `offsets` from its first";
  let arguments = (ins Tile:$source, ThreadsAttr:$layout, DenseI64ArrayAttr:$offsets);
  let results = (outs Variadic<Number>:$elements);
  let assemblyFormat = "$source attr-dict `:` functional-type($source, $elements)";
}

def AssembleOp : Kiln_Op<"assemble", [Pure]> {
  let summary = "The reverse of `fragment`";
  let arguments = (ins Variadic<Number>:$elements, ThreadsAttr:$layout,
                       DenseI64ArrayAttr:$offsets);
  let results = (outs Tile:$result);
  let assemblyFormat = "$elements attr-dict `:` functional-type($elements, $result)";
}

class CombiningOp<string word, dag extra = (ins)>
    : Kiln_Op<word, [Pure, AttrSizedOperandSegments, SingleBlock]> {
  let description = [{
    The body combines two lists of scalars. `scratch` is shared memory for the step between warps.
  }];
  let arguments = !con((ins Variadic<Tile>:$sources, Variadic<Number>:$identities,
                            Optional<MemoryType>:$scratch, I32Attr:$axis), extra);
  let results = (outs Variadic<Tile>:$outputs);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $sources `from` $identities (`through` $scratch^ `:` qualified(type($scratch)))? attr-dict
    `:` type($sources) `from` type($identities) `to` type($outputs) $region
  }];
  let hasVerifier = 1;
}

def ReduceOp : CombiningOp<"reduce"> { let summary = "Combines all of `axis`, leaving extent 1"; }
def ScanOp : CombiningOp<"scan", (ins UnitAttr:$reverse)> { let summary = "An inclusive scan"; }

//===--- Memory ---===//

def GlobalOp : Kiln_Op<"global", [Pure, AttrSizedOperandSegments]> {
  let summary = "A strided tensor in global memory. Tensors of different `resource` are disjoint";
  let description = [{
    A `constant` one stays the same while the launch runs. Of a `part`, that is known only for the
    elements that its accesses name.
  }];
  let arguments = (ins I64:$address, Variadic<Integer>:$extents, Variadic<Integer>:$strides,
                       I32Attr:$resource, UnitAttr:$constant, UnitAttr:$part);
  let results = (outs MemoryType:$result);
  let assemblyFormat = [{
    $address (`[` $extents^ `:` type($extents) `]` `[` $strides `:` type($strides) `]`)? attr-dict
    `:` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def AllocOp : Kiln_Op<"alloc"> {
  let summary = "A tensor in shared memory. Passes decide `storage` and `offset` unless given";
  let arguments = (ins StrAttr:$name, DenseI64ArrayAttr:$shape,
                       OptionalAttr<StorageAttr>:$storage, OptionalAttr<I32Attr>:$offset);
  let results = (outs Res<MemoryType, "", [MemAlloc]>:$result);
  let assemblyFormat = "$name $shape attr-dict `:` qualified(type($result))";
  let hasVerifier = 1;
}

def WindowOp : Kiln_Op<"window", [Pure, AttrSizedOperandSegments]> {
  let summary = "A tile's worth of a tensor, from `origin`";
  let description = [{
    Axis i of the tile runs along axis `axes[i]` of the tensor, or along none if that is -1. In a
    global tensor, only coordinates in [`begin`, `end`) exist; without those, nothing is checked.
    `peer` is the block of the cluster whose shared memory is meant. `aligned` promises that each
    contiguous run starts on a 16-byte boundary. `sweeps` promises that the indices of its loads are
    those of `Patches`; it has the fields of a `Sweep` for each axis, from the fastest.
  }];
  let arguments = (ins MemoryType:$root, Variadic<Integer>:$origin, Variadic<Integer>:$begin,
                       Variadic<Integer>:$end, Optional<I32>:$peer, DenseI32ArrayAttr:$axes,
                       UnitAttr:$aligned, DefaultValuedAttr<DenseI32ArrayAttr, "{}">:$sweeps);
  let results = (outs WindowType:$result);
  let assemblyFormat = [{
    $root (`[` $origin^ `:` type($origin) `]`)? (`from` $begin^ `:` type($begin))?
    (`to` $end^ `:` type($end))? (`in` $peer^)? attr-dict
    `of` qualified(type($root)) `as` qualified(type($result))
  }];
  let hasVerifier = 1;
}

class AccessOp<string word, dag window, dag extra>
    : Kiln_Op<word, [AttrSizedOperandSegments]> {
  let description = [{
    Each of `indices` is added to the coordinate on its entry of `index_axes`. They and `mask`
    broadcast to the window. With `per_thread`, each thread makes its own scalar access.
  }];
  let arguments = !con(window, (ins Variadic<Tile>:$indices, Optional<TileOrNumber>:$mask), extra,
                       (ins DefaultValuedAttr<DenseI32ArrayAttr, "{}">:$index_axes,
                            UnitAttr:$per_thread));
  string selection = [{
    (`at` $indices^ `:` type($indices))? (`if` $mask^ `:` type($mask))? attr-dict
    `of` qualified(type($window))
  }];
  let hasVerifier = 1;
}

def LoadOp : AccessOp<"load", (ins Reads<WindowType>:$window),
                      (ins Optional<Number>:$padding, UnitAttr:$no_tma,
                           DefaultValuedAttr<CachingAttr, "Caching::standard">:$caching)> {
  let results = (outs TileOrNumber:$result);
  let assemblyFormat = "$window (`or` $padding^ `:` type($padding))?" # selection #
                       "`to` type($result)";
}

def StoreOp : AccessOp<"store", (ins Writes<WindowType>:$window),
                       (ins TileOrNumber:$value, UnitAttr:$no_tma,
                            DefaultValuedAttr<CachingAttr, "Caching::standard">:$caching)> {
  let assemblyFormat = "$value `,` $window" # selection # "`from` type($value)";
}

def AtomicOp : AccessOp<"atomic", (ins Updates<WindowType>:$window),
                        (ins Variadic<TileOrNumber>:$values, Optional<MemoryType>:$scratch,
                             UpdateAttr:$update, OrderingAttr:$ordering, ReachAttr:$reach)> {
  let summary = "A strong access, giving the old values. `scratch` carries them to replicas";
  let results = (outs TileOrNumber:$result);
  let assemblyFormat = [{
    $update $ordering $reach $window (`with` $values^ `:` type($values))?
    (`through` $scratch^ `:` qualified(type($scratch)))?
  }] # selection # "`to` type($result)";
}

def AddressOp : Kiln_Op<"address", [Pure]> {
  let summary = "The address of a window's first element";
  let arguments = (ins WindowType:$window);
  let results = (outs Integer:$result);
  let assemblyFormat = "$window attr-dict `of` qualified(type($window)) `to` type($result)";
}

//===--- Products, copies and synchronisation ---===//

def MmaOp : Kiln_Op<"mma", [AllTypesMatch<["accumulator", "result"]>, AttrSizedOperandSegments]> {
  let summary = "accumulator + a b, where an operand is a tile or a shared window of `dtype`";
  let description = [{
    `atom` names the instruction, repeated over `along_m` by `along_n` groups of threads. With
    `async` the result is pending. If `keep` is false, the accumulator counts as zero. With
    `positions`, a has two of each four elements along K, as for `mma_sparse`. With `pair`, each
    block of a cluster of two gives half of b's columns. With `scales`, a's and b's, the
    operands' bytes hold `element`s, of which each `group` has a scale of `scale_type`. The scales
    come in words, as the target's instruction reads them.
  }];
  let arguments = (ins Reads<AnyTypeOf<[Tile, WindowType]>>:$a,
                       Reads<AnyTypeOf<[Tile, WindowType]>>:$b, Tile:$accumulator,
                       Optional<Tile>:$positions, Variadic<Tile>:$scales, Optional<I1>:$keep,
                       StrAttr:$dtype, UnitAttr:$async,
                       OptionalAttr<StrAttr>:$atom, DefaultValuedAttr<I32Attr, "1">:$along_m,
                       DefaultValuedAttr<I32Attr, "1">:$along_n, UnitAttr:$interleaved,
                       UnitAttr:$pair, DefaultValuedOptionalStrAttr<StrAttr, "">:$element,
                       DefaultValuedOptionalStrAttr<StrAttr, "">:$scale_type,
                       DefaultValuedOptionalAttr<I32Attr, "0">:$group);
  let results = (outs Tile:$result);
  let assemblyFormat = [{
    $dtype $a `,` $b `,` $accumulator (`at` `(` $positions^ `:` type($positions) `)`)?
    (`scaled` `(` $scales^ `:` type($scales) `)`)? (`if` $keep^)? attr-dict
    `:` type($a) `,` type($b) `,` type($result)
  }];
  let hasVerifier = 1;
}

def CopyOp : Kiln_Op<"copy", [AttrSizedOperandSegments]> {
  let summary = "An asynchronous copy, which ends as one arrival on a barrier or else in a `wait`";
  let description = [{
    `indices` and `mask` select from a global source as a load's do. By TMA, the source has `sweeps`
    and the indices are scalars, those of its first row. With `prefetch`, TMA only brings the source
    into L2.
  }];
  let arguments = (ins Reads<WindowType>:$source, Writes<WindowType>:$destination,
                       Optional<BarriersType>:$barriers, Optional<I32>:$index,
                       DefaultValuedAttr<EngineAttr, "Engine::any">:$engine,
                       DefaultValuedAttr<CachingAttr, "Caching::standard">:$caching,
                       UnitAttr:$multicast, UnitAttr:$add, UnitAttr:$per_thread, UnitAttr:$prefetch,
                       Variadic<TileOrNumber>:$indices, Optional<TileOrNumber>:$mask,
                       DefaultValuedAttr<DenseI32ArrayAttr, "{}">:$index_axes);
  let results = (outs TokenType:$token);
  let builders = [OpBuilder<
    (ins "mlir::Type":$token, "mlir::Value":$source, "mlir::Value":$destination,
         "mlir::Value":$barriers, "mlir::Value":$index, "Engine":$engine, "Caching":$caching,
         CArg<"bool", "false">:$multicast, CArg<"bool", "false">:$add),
    [{ build($_builder, $_state, token, source, destination, barriers, index, engine, caching,
             multicast, add, false, false, mlir::ValueRange(), mlir::Value()); }]>];
  let assemblyFormat = [{
    $source `,` $destination (`on` $barriers^ `[` $index `]`)?
    (`at` `(` $indices^ `:` type($indices) `)`)? (`if` `(` $mask^ `:` type($mask) `)`)? attr-dict
    `:` qualified(type($source))  `,` qualified(type($destination))
  }];
  let hasVerifier = 1;
}

def NoTokenOp : Kiln_Op<"no_token", [Pure]> {
  let results = (outs TokenType:$token);
  let assemblyFormat = "attr-dict";
}

def WaitOp : Kiln_Op<"wait", [AllTypesMatch<["pending", "result"]>]> {
  let summary = "Waits for a pending product or copy. Once `counted`, it only pins registers";
  let arguments = (ins AnyTypeOf<[Tile, TokenType]>:$pending, UnitAttr:$counted);
  let results = (outs AnyTypeOf<[Tile, TokenType]>:$result);
  let assemblyFormat = "$pending attr-dict `:` type($pending)";
}

def AfterOp : Kiln_Op<"after", [SingleBlock, NoTerminator]> {
  let summary = "Runs its body at the first point where `pending` is known to be done";
  let description = [{ With `patient`, it may wait through iterations that do not reach it. }];
  let arguments = (ins AnyTypeOf<[Tile, TokenType]>:$pending, UnitAttr:$placed, UnitAttr:$patient);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$pending `:` type($pending) attr-dict-with-keyword $region";
}

def WaitGroupOp : Kiln_Op<"wait_group"> {
  let summary = "Waits until at most `pending` of the newest groups of a queue are unfinished";
  let arguments = (ins QueueAttr:$queue, I32Attr:$pending, UnitAttr:$per_thread);
  let assemblyFormat = "$queue $pending attr-dict";
}

def BarriersOp : Kiln_Op<"barriers"> {
  let summary = "`count` mbarriers, initialised when the block starts";
  let arguments = (ins StrAttr:$name, I32Attr:$count, I32Attr:$arrivals,
                       OptionalAttr<I32Attr>:$offset);
  let results = (outs Res<BarriersType, "", [MemAlloc]>:$result);
  let assemblyFormat = "$name attr-dict";
}

def ArriveOp : Kiln_Op<"arrive"> {
  let summary = "One arrival for each warp, or for the role (`once`), or for each thread";
  let arguments = (ins BarriersType:$barriers, I32:$index, Optional<I32>:$peer,
                       UnitAttr:$all_peers, UnitAttr:$once, UnitAttr:$per_thread);
  let assemblyFormat = "$barriers `[` $index `]` (`in` $peer^)? attr-dict";
}

def AwaitOp : Kiln_Op<"await"> {
  let summary = "Waits for the end of a barrier's phase of this parity";
  let arguments = (ins BarriersType:$barriers, I32:$index, I32:$parity);
  let assemblyFormat = "$barriers `[` $index `]` `,` $parity attr-dict";
}

def PipelineOp : Kiln_Op<"pipeline"> {
  let summary = "A ring of stages, which a producer fills and consumers release";
  let description = [{
    As barriers it stands for those of its full stages, so a copy `on` it fills a stage. The copies
    of a consumer may `all` take each stage, or be `alternating`. With `ping_pong` there is no
    producer: each copy has one stage, which the copy before it releases. In a role, each copy of the
    role has a ring of its own.
  }];
  let arguments = (ins I32Attr:$stages, SharingAttr:$sharing);
  let results = (outs Res<BarriersType, "", [MemAlloc]>:$result);
  let assemblyFormat = "$stages $sharing attr-dict";
}

def AcquireOp : Kiln_Op<"acquire"> {
  let summary = "Waits for a side's next stage. With `ahead`, the next `acquire` gets the same one";
  let arguments = (ins BarriersType:$pipeline, SideAttr:$side, UnitAttr:$ahead);
  let results = (outs I32:$slot, I32:$parity);
  let assemblyFormat = "$side $pipeline attr-dict";
}

def SkipOp : Kiln_Op<"skip"> {
  let summary = "Moves a consumer past stages that another takes";
  let arguments = (ins BarriersType:$pipeline, I32:$count);
  let assemblyFormat = "$pipeline `,` $count attr-dict";
}

class StageOp<string word> : Kiln_Op<word> {
  let description = [{ It counts for each of the role's `warps`, `once`, or when its `mma`s end. }];
  let arguments = (ins BarriersType:$pipeline, Optional<I32>:$slot, SignalAttr:$signal,
                       UnitAttr:$per_thread);
  let assemblyFormat = "$pipeline (`[` $slot^ `]`)? $signal attr-dict";
}

def CommitOp : StageOp<"commit"> { let summary = "The producer has filled a stage"; }
def ReleaseOp : StageOp<"release"> { let summary = "A consumer gives a stage back"; }

def SyncOp : Kiln_Op<"sync"> {
  let summary = "A barrier among the role's threads, or with `cluster` among all of the cluster's";
  let arguments = (ins UnitAttr:$cluster);
  let assemblyFormat = "attr-dict";
}

def ClusterStartedOp : Kiln_Op<"cluster_started", [HasParent<"LaunchOp">]> {
  let summary = "Waits until the cluster's blocks have all started and set up their barriers";
  let assemblyFormat = "attr-dict";
}

def FenceOp : Kiln_Op<"fence"> {
  let summary = "Orders earlier accesses to shared memory, or to all, before the async proxy's";
  let arguments = (ins UnitAttr:$global);
  let assemblyFormat = "attr-dict";
}

def TryCancelOp : Kiln_Op<"try_cancel"> {
  let summary = "Asks, in each block of the cluster, for the work of one that has not started";
  let description = [{
    The answer is 16 bytes at the shared address `answer`. It counts as one arrival on the barrier.
  }];
  let arguments = (ins I32:$answer, BarriersType:$barriers);
  let assemblyFormat = "$answer `on` $barriers attr-dict";
}

def CancelledOp : Kiln_Op<"cancelled"> {
  let summary = "The first block of the cluster that such an answer names, or -1 for none";
  let arguments = (ins I32:$answer);
  let results = (outs I32:$first);
  let assemblyFormat = "$answer attr-dict";
}

//===--- Tensor memory; see tensor_memory.h ---===//

def TmemAllocOp : Kiln_Op<"tmem_alloc"> {
  let summary = "`rows` by `columns` 32-bit cells, from column `offset` of the block's allocation";
  let description = [{
    The products of a `pair` span two blocks. A `transient` matrix is free after its last use.
    Each copy of a role has its own, `stride` columns after the last's.
  }];
  let arguments = (ins StrAttr:$name, I32Attr:$rows, I32Attr:$columns, UnitAttr:$pair,
                       UnitAttr:$transient, OptionalAttr<I32Attr>:$offset,
                       DefaultValuedAttr<I32Attr, "0">:$stride);
  let results = (outs Res<TmemType, "", [MemAlloc]>:$result);
  let assemblyFormat = "$name attr-dict";
}

def TmemLoadOp : Kiln_Op<"tmem_load"> {
  let summary = "The tile that starts at `column`";
  let arguments = (ins Reads<TmemType>:$matrix, I32:$column, ThreadsAttr:$layout);
  let results = (outs Tile:$result);
  let assemblyFormat = "$matrix `[` $column `]` attr-dict `:` type($result)";
}

def TmemStoreOp : Kiln_Op<"tmem_store"> {
  let summary = "The reverse of `tmem_load`. Narrow elements share a cell";
  let arguments = (ins Tile:$value, Writes<TmemType>:$matrix, I32:$column, ThreadsAttr:$layout);
  let assemblyFormat = "$value `,` $matrix `[` $column `]` attr-dict `:` type($value)";
}

def TmemMmaOp : Kiln_Op<"tmem_mma"> {
  let summary = "Starts adding a b to the accumulator at `column`, or to zero unless `keep`";
  let description = [{
    Operands of fewer than 8 bits are given as bytes. With `scales`, those of A and of B, each `group`
    elements along K have a scale of `scale_type`.
  }];
  let arguments = (ins Reads<AnyTypeOf<[WindowType, TmemType]>>:$a, Reads<WindowType>:$b,
                       Updates<TmemType>:$matrix, I32:$column, I32:$a_column, I1:$keep,
                       Arg<Variadic<TmemType>, "", [MemRead]>:$scales, StrAttr:$a_type,
                       StrAttr:$b_type, DefaultValuedStrAttr<StrAttr, "">:$scale_type,
                       DefaultValuedAttr<I32Attr, "0">:$group);
  let assemblyFormat = [{
    $a_type $a `[` $a_column `]` `,` $b_type $b `to` $matrix `[` $column `]` `if` $keep
    (`scaled` $scales^)? attr-dict `:` type($a) `,` qualified(type($b))
  }];
}

def TmemCommitOp : Kiln_Op<"tmem_commit"> {
  let summary = "One arrival when the role's `tmem_mma`s so far are done; here, or in `blocks`";
  let arguments = (ins BarriersType:$barriers, I32:$index, Optional<I32>:$blocks);
  let assemblyFormat = "$barriers `[` $index `]` (`in` $blocks^)? attr-dict";
}

#endif

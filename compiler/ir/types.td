#ifndef KILN_TYPES
#define KILN_TYPES

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Kiln_Dialect : Dialect {
  let name = "kiln";
  let cppNamespace = "::kiln::ir";
  let summary = "Host programs and GPU kernels, at the level of tiles and of threads";
  let description = [{
    A tile is a builtin `tensor`, whose encoding is its `#kiln.threads` layout once that is decided.
    Elementwise arithmetic is `arith`'s and `math`'s, and control flow is `scf`'s. Addresses are
    `i64`, and tf32 values `f32`.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::scf::SCFDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

class Kiln_Attr<string name, string word> : AttrDef<Kiln_Dialect, name> { let mnemonic = word; }
class Kiln_Type<string name, string word> : TypeDef<Kiln_Dialect, name> { let mnemonic = word; }

def ThreadsAttr : Kiln_Attr<"Threads", "threads"> {
  let summary = "Which threads hold which elements of a tile; see distribution.h";
  let parameters = (ins ArrayRefParameter<"::kiln::ir::Digit">:$digits);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
}

def StorageAttr : Kiln_Attr<"Storage", "storage"> {
  let summary = "Where a shared tensor's elements are; see storage.h";
  let parameters = (ins ArrayRefParameter<"::kiln::ir::Digit">:$digits, "int":$swizzle);
  let hasCustomAssemblyFormat = 1;
}

def MemoryType : Kiln_Type<"Memory", "memory"> {
  let summary = "a whole tensor in global or shared memory";
  let parameters = (ins "::mlir::Type":$element, "int":$rank);
  let assemblyFormat = "`<` $element `,` $rank `>`";
}

def WindowType : Kiln_Type<"Window", "window"> {
  let summary = "a tile's worth of a tensor";
  let parameters = (ins "::mlir::RankedTensorType":$tile);
  let assemblyFormat = "`<` $tile `>`";
}

def BarriersType : Kiln_Type<"Barriers", "barriers"> { let summary = "an array of mbarriers"; }
def TmemType : Kiln_Type<"Tmem", "tmem"> { let summary = "a matrix in tensor memory"; }
def TokenType : Kiln_Type<"Token", "token"> { let summary = "a pending copy"; }

def Tile : StaticShapeTensorOf<[AnyType]>;
def Number : AnyTypeOf<[AnySignlessInteger, AnyFloat]>;
def TileOrNumber : AnyTypeOf<[Tile, Number]>;
def Integer : AnyTypeOf<[I32, I64]>;

class Kiln_Enum<string name, list<string> cases>
    : I32EnumAttr<name, name, !foreach(i, !range(cases), I32EnumAttrCase<cases[i], i>)> {
  let cppNamespace = "::kiln::ir";
}

def FieldAttr : Kiln_Enum<"Field", ["address", "extent", "stride", "scalar", "given"]>;
def QueryAttr : Kiln_Enum<"Query", ["sm_count", "resident_blocks"]>;
def IdAttr : Kiln_Enum<"Id", ["thread", "warp", "block_x", "block_y", "block_z", "cluster_rank"]>;
def CachingAttr : Kiln_Enum<"Caching", ["standard", "streaming", "keep", "bypass_l1"]>;
def OrderingAttr : Kiln_Enum<"Ordering", ["relaxed", "acquire", "release", "acq_rel"]>;
def ReachAttr : Kiln_Enum<"Reach", ["cta", "cluster", "gpu", "sys"]>;
def UpdateAttr : Kiln_Enum<"Update", ["load", "store", "add", "max", "min", "umax", "umin",
                                      "bit_and", "bit_or", "bit_xor", "exchange", "cas"]>;
def EngineAttr : Kiln_Enum<"Engine", ["any", "no_tma", "tma", "cp_async"]>;
// What inline PTX depends on beyond its own thread: its index, or others in its block or cluster.
def PtxEffectAttr : Kiln_Enum<"PtxEffect", ["thread", "index", "block", "cluster"]>;
def SharingAttr : Kiln_Enum<"Sharing", ["all", "alternating", "ping_pong"]>;
def SideAttr : Kiln_Enum<"Side", ["producer", "consumer"]>;
def SignalAttr : Kiln_Enum<"Signal", ["warps", "once", "mma"]>;
def QueueAttr : Kiln_Enum<"Queue", ["mma", "cp_async", "bulk", "bulk_read"]>;

#endif

"""From a listing, in the standard assembly syntax, to a SPIR-V 1.5 module."""

import itertools
import re
import struct
from collections import defaultdict


def _numbers(text: str, prefix: str = "") -> dict[str, int]:
    pairs = (entry.split("=") for entry in text.split())
    return {prefix + name: int(number) for name, number in pairs}


_OPCODES = _numbers("""
    Source=3 Name=5 String=7 Line=8
    Extension=10 ExtInstImport=11 ExtInst=12 MemoryModel=14 EntryPoint=15 ExecutionMode=16
    Capability=17 TypeVoid=19 TypeBool=20 TypeInt=21 TypeFloat=22 TypeVector=23 TypeArray=28
    TypeStruct=30 TypePointer=32 TypeFunction=33 ConstantTrue=41 ConstantFalse=42 Constant=43
    Function=54 FunctionEnd=56 Variable=59 Load=61 Store=62 AccessChain=65 Decorate=71
    MemberDecorate=72 CompositeConstruct=80 CompositeExtract=81 ConvertFToU=109 ConvertFToS=110
    ConvertSToF=111 ConvertUToF=112 UConvert=113 SConvert=114 FConvert=115 ConvertUToPtr=120
    Bitcast=124 SNegate=126 FNegate=127 IAdd=128 FAdd=129 ISub=130 FSub=131 IMul=132 FMul=133
    UDiv=134 SDiv=135 FDiv=136 UMod=137 LogicalEqual=164 LogicalNotEqual=165 LogicalOr=166
    LogicalAnd=167 LogicalNot=168 Select=169 IEqual=170 INotEqual=171 ULessThan=176 SLessThan=177
    ULessThanEqual=178 SLessThanEqual=179 FOrdEqual=180 FUnordNotEqual=183 FOrdLessThan=184
    FOrdLessThanEqual=188 ShiftRightLogical=194 ShiftRightArithmetic=195 ShiftLeftLogical=196
    BitwiseOr=197 BitwiseXor=198 BitwiseAnd=199 Not=200 BitReverse=204 BitCount=205
    ControlBarrier=224 MemoryBarrier=225 AtomicLoad=227 AtomicExchange=229 AtomicCompareExchange=230
    AtomicIAdd=234 AtomicSMin=236 AtomicUMin=237 AtomicSMax=238 AtomicUMax=239 AtomicAnd=240
    AtomicOr=241 AtomicXor=242 LoopMerge=246 SelectionMerge=247 Label=248 Branch=249
    BranchConditional=250 Return=253 Unreachable=255 GroupNonUniformBallot=339
    GroupNonUniformShuffle=345
    TypeCooperativeMatrixKHR=4456 CooperativeMatrixLoadKHR=4457 CooperativeMatrixStoreKHR=4458
    CooperativeMatrixMulAddKHR=4459 AtomicFAddEXT=6035
""", "Op")  # fmt: skip
_CAPABILITIES = _numbers("""
    Shader=1 Float16=9 Float64=10 Int64=11 Int64Atomics=12 Int16=22 Int8=39 GroupNonUniform=61
    GroupNonUniformBallot=64 GroupNonUniformShuffle=65 StorageBuffer16BitAccess=4433
    StorageBuffer8BitAccess=4448 DenormPreserve=4464 SignedZeroInfNanPreserve=4466
    RoundingModeRTE=4467 BFloat16TypeKHR=5116 BFloat16CooperativeMatrixKHR=5118
    VulkanMemoryModel=5345 PhysicalStorageBufferAddresses=5347 CooperativeMatrixKHR=6022
    AtomicFloat32AddEXT=6033 AtomicFloat64AddEXT=6034
""")  # fmt: skip
_ENUMERANTS = _numbers("""
    None=0 Unroll=1 Aligned=2 NonPrivatePointer=32 GLCompute=5 PhysicalStorageBuffer64=5348 Vulkan=3
    LocalSize=17 DenormPreserve=4459 SignedZeroInfNanPreserve=4461 RoundingModeRTE=4462 Input=1
    Workgroup=4 Function=7 PushConstant=9 PhysicalStorageBuffer=5349 Block=2 ArrayStride=6
    BuiltIn=11 Offset=35 NoContraction=42 NumWorkgroups=24 WorkgroupId=26 LocalInvocationIndex=29
    SubgroupLocalInvocationId=41 BFloat16KHR=0 NoneKHR=0 MatrixASignedComponentsKHR=1
    MatrixBSignedComponentsKHR=2 MatrixCSignedComponentsKHR=4 MatrixResultSignedComponentsKHR=8
    RoundEven=2 Trunc=3 FAbs=4 SAbs=5 Floor=8 Ceil=9 Sqrt=31 UMin=38 SMin=39 UMax=41 SMax=42 Fma=50
    FindUMsb=75 DontUnroll=2 Unknown=0
""")  # fmt: skip
_UNTYPED = (
    "OpType",
    "OpLabel",
    "OpExtInstImport",
    "OpString",
)  # their result is their first operand
_LITERAL_CODES = {"%u32": "<I", "%u64": "<Q", "%f32": "<f", "%f64": "<d"}
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\S+')
_MAGIC, _VERSION = 0x07230203, 0x00010500


def quoted(text: str) -> str:
    """As a string of one line."""
    printable = "".join(letter if letter.isprintable() else "?" for letter in text)
    return '"' + re.sub(r'["\\]', r"\\\g<0>", printable) + '"'


def assemble(listing: str) -> bytes:
    ids: defaultdict[str, int] = defaultdict(itertools.count(1).__next__)
    words: list[int] = []
    for line in listing.splitlines():
        tokens = _TOKEN.findall(line) if '"' in line else line.split()
        if not tokens or tokens[0] == ";":
            continue
        if tokens[0][0] == "%":
            result, _, name, *tokens = tokens
            tokens.insert(not name.startswith(_UNTYPED), result)
        else:
            name, *tokens = tokens
        if name == "OpConstant":
            number = (float if tokens[0][1] == "f" else int)(tokens[2])
            operands = [ids[tokens[0]], ids[tokens[1]]]
            operands += _words(struct.pack(_LITERAL_CODES[tokens[0]], number))
        elif name == "OpCapability":
            operands = [_CAPABILITIES[tokens[0]]]
        else:
            operands = []
            for token in tokens:
                operands += [ids[token]] if token[0] == "%" else _literal(token)
        words.append(len(operands) + 1 << 16 | _OPCODES[name])
        words += operands
    return struct.pack(f"<{len(words) + 5}I", _MAGIC, _VERSION, 0, len(ids) + 1, 0, *words)


def _literal(token: str) -> list[int]:
    if token[0] == '"':
        text = re.sub(r"\\(.)", r"\1", token[1:-1]).encode()
        return _words(text + bytes(4 - len(text) % 4))
    return [int(token) if token.isdigit() else sum(map(_ENUMERANTS.__getitem__, token.split("|")))]


def _words(content: bytes) -> list[int]:
    return [word for (word,) in struct.iter_unpack("<I", content)]

// A zip file whose entries are stored as they are, since pictures are compressed already. It refers to their blobs,
// and so holds only one of them in memory at a time.

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, crc) => {
  for (let bit = 0; bit < 8; bit++) crc = crc & 1 ? 0xedb88320 ^ (crc >>> 1) : crc >>> 1;
  return crc;
});

function crc32(bytes) {
  let crc = ~0;
  for (let i = 0; i < bytes.length; i++) crc = CRC_TABLE[(crc ^ bytes[i]) & 255] ^ (crc >>> 8);
  return ~crc;
}

/** Numbers of two and four bytes, the lowest first. */
const u16 = (number) => [number & 255, (number >>> 8) & 255];
const u32 = (number) => [...u16(number), ...u16(number >>> 16)];

/** `files` are blobs by their names, which are ASCII. */
export async function zip(files, now = new Date()) {
  const time = (now.getHours() << 11) | (now.getMinutes() << 5) | (now.getSeconds() >> 1);
  const date = ((now.getFullYear() - 1980) << 9) | ((now.getMonth() + 1) << 5) | now.getDate();
  const [entries, directory] = [[], []];
  let offset = 0;
  for (const [name, blob] of files) {
    const crc = crc32(new Uint8Array(await blob.arrayBuffer()));
    // The version needed, no flags, no compression, when, the checksum, both sizes, and the lengths of name and extras
    const about = [...[10, 0, 0, time, date].flatMap(u16), ...[crc, blob.size, blob.size].flatMap(u32), ...[name.length, 0].flatMap(u16)];
    const header = Uint8Array.from([...u32(0x04034b50), ...about]);
    entries.push(header, name, blob);
    // The version that made it; then no comment, disk or attributes
    directory.push(Uint8Array.from([...u32(0x02014b50), ...u16(10), ...about, ...Array(10).fill(0), ...u32(offset)]), name);
    offset += header.length + name.length + blob.size;
  }
  const listing = new Blob(directory);
  if (offset + listing.size >= 2 ** 32 || files.size >= 2 ** 16) throw new Error("a zip holds at most 4 GB and 65,535 files: select fewer pictures");
  const end = [...u32(0x06054b50), ...[0, 0, files.size, files.size].flatMap(u16), ...u32(listing.size), ...u32(offset), ...u16(0)];
  return new Blob([...entries, listing, Uint8Array.from(end)], { type: "application/zip" });
}

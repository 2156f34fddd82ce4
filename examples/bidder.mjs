// Example client for Node 18 or later, with a timeout. Usage: node bidder.mjs http://127.0.0.1:8000 2.40 1.68
import http from "node:http";
import { pathToFileURL } from "node:url";

const agent = new http.Agent({ keepAlive: true, maxSockets: 64 });

function post(url, body, timeoutMs) {
  const apiKey = process.env.BIDSHADE_API_KEY;
  const options = { method: "POST", agent, signal: AbortSignal.timeout(timeoutMs), headers: apiKey ? { Authorization: `Bearer ${apiKey}` } : {} };
  return new Promise((resolve, reject) => {
    const request = http.request(url, options, (response) => {
      response.toArray().then((chunks) => {
        if (response.statusCode !== 200) throw new Error(`POST returned HTTP ${response.statusCode}, expected 200`);
        return JSON.parse(Buffer.concat(chunks));
      }).then(resolve, reject);
    });
    request.on("error", reject).end(JSON.stringify(body));
  });
}

// Returns { id, price }. The price is null for no bid. After a timeout or an error, the price is
// auction.current_bid and the id is null.
export async function requestBid(baseUrl, auction, timeoutMs = 20) {
  try {
    const { id, price } = await post(`${baseUrl}/v1/bid`, auction, timeoutMs);
    return { id, price };
  } catch {
    return { id: null, price: auction.current_bid };
  }
}

// Sends a bid's outcome; call it outside the bidding path. It is idempotent, so retry if it throws.
export async function sendFeedback(baseUrl, id, won) {
  if (id) await post(`${baseUrl}/v1/feedback`, { id, won }, 5000);
}

if (import.meta.url === pathToFileURL(process.argv[1]).href) {
  const [baseUrl, value, currentBid, timeoutMs = 1000] = process.argv.slice(2);
  const bid = await requestBid(baseUrl, { value: +value, current_bid: +currentBid, placement: "front-top" }, +timeoutMs);
  await sendFeedback(baseUrl, bid.id, true);
  console.log(bid.price);
}
